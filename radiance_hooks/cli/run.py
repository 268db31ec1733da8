"""`radiance-hooks run`"""

import os
import signal
from typing import Annotated

import typer

from radiance_hooks import boot
from radiance_hooks.cli.output import load_config, stop
from radiance_hooks.engine import switches


def run(
    command: Annotated[list[str], typer.Argument(help="The command and its arguments, after --.")],
) -> None:
    """Run a command with the hooks on. It takes over this process, so signals and the exit code are its own."""
    load_config()
    path = boot.shim_first(os.environ.get("PYTHONPATH", ""))
    # If something later drops the shim from PYTHONPATH, this has vLLM's plugin start the hooks.
    master = os.environ.get(switches.MASTER, "").strip() or "1"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path, switches.MASTER: master})
    except (OSError, ValueError) as error:
        stop(f"cannot run {command[0]!r}: {error}", 127 if isinstance(error, FileNotFoundError) else 126)
