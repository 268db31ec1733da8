"""`radiance-hooks tune`"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from radiance_hooks import boot
from radiance_hooks.cli import models
from radiance_hooks.cli.output import JsonFlag, print_json, print_table, print_text, stop
from radiance_hooks.dry_run import cards
from radiance_hooks.engine import switches
from radiance_hooks.testing import platform_plugin


def tune(
    model: models.Model,
    arguments: models.Arguments = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show vLLM's log on stderr.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Search for this card's best plans for a model, and store them for later starts. It needs no weights."""
    models.require_hooks_and_vllm("tune")
    if not platform_plugin() and cards.present() is None:
        stop("this machine has no GPU, and tune times kernels on the card that will serve")
    environment = os.environ | {"PYTHONPATH": boot.shim_first(os.environ.get("PYTHONPATH", ""))}
    environment |= {switches.RACE: "tune", "VLLM_NO_USAGE_STATS": "1", "RADIANCE_REQUIRE": ""}
    if not verbose:
        environment |= {"VLLM_LOGGING_LEVEL": "ERROR", "RADIANCE_LOG_LEVEL": "error"}
    with tempfile.TemporaryDirectory(prefix="radiance-tune-") as scratch:
        (source, own), result = models.locate(model, Path(scratch)), Path(scratch, "result.json")
        command = sys.executable, "-P", "-m", "radiance_hooks.bench.load_only", str(result), source
        status = subprocess.call([*command, *own, *(arguments or ())], env=environment, stdout=sys.stderr)
        if not result.exists():
            stop(f"vLLM ended with the status {status} while it loaded {model}", 1)
        found = json.loads(result.read_text())
    if "error" in found:
        stop(f"vLLM cannot load {model}: {found['error'].replace(source, model)}")
    if as_json:
        print_json(found)
    elif found["races"]:
        rows = [
            (name, each["hook"], f"{each['speed_up']:.2f}x", each["runs"])
            for name, each in found["races"].items()
        ]
        print_table(("Race", "Hook", "Up to 64 tokens", "Runs"), rows)
        print_text(f"Later starts read the plans from {found['store']}.")
    elif not found["failures"]:
        print_text("No hook has a kernel to tune for this model. `radiance-hooks check` says why.")
    if found["failures"]:
        stop("\n".join(found["failures"]), 1)
