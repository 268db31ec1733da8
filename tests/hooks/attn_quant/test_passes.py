"""A registered pass and the compile key. No vLLM is needed for that."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import pytest, radiance_hooks
from radiance_hooks.engine import identity, runtime
from radiance_hooks.toolkit import passes

radiance_hooks.install("hooks.toml")

def key_after(**settings):
    passes.register("mine", "site", len, **settings)
    return identity.graph_key(runtime.engine)

before = identity.graph_key(runtime.engine)
first, again, other = key_after(settings=1), key_after(settings=1), key_after(settings=2)
assert first == again and len({before, first, other}) == 3
with pytest.raises(ValueError, match="affects_graph"):
    passes.register("expert_stats", "site", len)
with pytest.raises(radiance_hooks.ConfigError, match="mine"):
    passes.register("mina", "site", len)
"""


def test_a_pass_and_its_settings_enter_the_compile_key(tmp_path):
    (tmp_path / "hooks.toml").write_text(
        '[hooks.mine]\n[[hooks.mine.patch]]\ntarget = "json"\ncall = "radiance_hooks:noop"'
    )
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-c", SCRIPT], os.environ | {"PYTHONPATH": path}
    child = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
