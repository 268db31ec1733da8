"""The import paths of release 0.1."""

import subprocess
import sys

RELEASED = """
    convert csf.batch csf.blocks csf.codec csf.slabs csf.stream csf errors expert_file expert_heatmap expert_usage
    folder memory modelopt ple ple_stream report shards source staging survey tensors vocab_corpus vocab_counts
    vocab_list
"""
PROGRAM = """
import importlib, sys
import radiance_hooks
radiance_hooks.install()
for name in sys.argv[1:]:
    module = importlib.import_module(f"radiance_hooks.formats.{name}")
    assert module.__name__.split(".")[2] in ("checkpoint", "experts", "vocab"), module
    assert module is sys.modules[module.__name__] and module.__spec__.name == module.__name__
loaded = {module for name, module in sys.modules.items() if name.startswith("radiance_hooks.formats")}
assert len(loaded) == len({module.__file__ for module in loaded})
import radiance_hooks.formats.csf.codec
from radiance_hooks.formats import csf, vocab_list
assert radiance_hooks.formats.csf.codec.Codec is csf.Codec and vocab_list.VERSION == 1
"""


def test_each_old_path_gives_the_one_moved_module():
    child = subprocess.run([sys.executable, "-c", PROGRAM, *RELEASED.split()], capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
