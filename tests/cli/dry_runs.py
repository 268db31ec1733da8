"""Many dry runs on one card for one import of vLLM, with traps for compilers and connections."""

import json
import os
import shlex
import sys
from pathlib import Path

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.dry_run import cards, process

_TRAPPED = "nvcc", "ptxas", "ninja", "hipcc", "cc", "gcc", "c++", "g++"


def predict_all(project, card, lines, advises=False):
    """Each line is a model and its arguments. A preset is cut down to four layers."""
    folder, cases = project.folder, []
    for line in lines:
        model, *arguments = shlex.split(line)
        if model in PRESETS and not (folder / model).exists():
            (folder / model).mkdir()
            PRESETS[model].write(folder / model, layers=4)
        cases.append([str(folder / model), arguments, advises])
    sprung = project.write("sprung.txt", "")
    for name in _TRAPPED:
        project.write(f"cuda/bin/{name}", f'#!/bin/sh\necho "$0 $*" >> "{sprung}"\nexit 1\n').chmod(0o755)
    (scratch := folder / "scratch").mkdir()
    made = process.environment(scratch)
    changed = {name: made.get(name) for name in {*made, *os.environ} if made.get(name) != os.getenv(name)}
    changed.pop("PYTHONPATH", None)
    changed |= {"CUDA_HOME": folder / "cuda", "PATH": f"{folder / 'cuda/bin'}:{os.environ['PATH']}"}
    changed |= {"RADIANCE_HOOKS_CONFIG": None, "RADIANCE_LOG": None}
    project.call(sys.executable, "-P", __file__, card, input=json.dumps(cases), **changed)
    assert sprung.read_text() == ""
    return dict(zip(lines, json.loads((folder / "found.json").read_text()), strict=True))


def _trap_connections(event, details):
    if event in ("socket.connect", "socket.getaddrinfo"):
        with Path("sprung.txt").open("a") as sprung:
            print(event, details, file=sprung)
        raise OSError("a dry run connects to nothing")


if __name__ == "__main__":
    sys.addaudithook(_trap_connections)
    from radiance_hooks.dry_run import advice
    from radiance_hooks.dry_run.runs import Runs

    runs = Runs(cards.CARDS[sys.argv[1]])
    Path("found.json").write_text(json.dumps([advice.predict(runs, *case) for case in json.load(sys.stdin)]))
    os._exit(0)
