"""An arm in a process of its own. `python -m` of this module is the other end of the pipe."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from radiance_hooks import boot
from radiance_hooks.bench.job import Arm, BenchError, Job
from radiance_hooks.engine import switches
from radiance_hooks.testing import PLATFORM_SWITCH

_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "RAY_USAGE_STATS_ENABLED": "0", "VLLM_HOST_IP": "127.0.0.1"}


def environment_of(arm: Arm) -> dict[str, str]:
    """The hooks start through the shim, as in a server. A stock arm sees none of our variables."""
    environment = _PRIVATE | dict(os.environ) | dict(arm.variables) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    for name in [name for name in environment if name.startswith("RADIANCE_") and name != PLATFORM_SWITCH]:
        if arm.stock or name == switches.RUN_ID or (arm.without and name == "RADIANCE_REQUIRE"):
            del environment[name]
    off = {switches.MASTER: "0"} if arm.stock else {}  # the shim still finds a checkout that is not installed
    return environment | off | {"PYTHONPATH": boot.shim_first(environment.get("PYTHONPATH", ""))}


class ArmProcess:
    """Starts at once and does not wait. vLLM's output goes to `stem`.log, and our events to `stem`.jsonl."""

    def __init__(self, job: Job, arm: Arm, stem: Path) -> None:
        self.arm, self.log, self.events = arm, stem.with_suffix(".log"), stem.with_suffix(".jsonl")
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, self.log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=environment_of(arm) | {"RADIANCE_LOG": str(self.events)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that stop() reaches every worker
            )
        self._pipe.send((job, arm.arguments))

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the arm's `Engine`. The first call waits until that is up."""
        with contextlib.suppress(OSError):  # it may have left its error in the pipe
            self._pipe.send((method, arguments))
        try:
            while not self._pipe.poll(1):
                if self._process.poll() is not None:  # a worker may still hold the pipe open
                    raise EOFError
            answer = self._pipe.recv()
        except (EOFError, OSError):
            answer = BenchError(f"its process ended with the code {self._process.wait()}")
        if isinstance(answer, BenchError):
            raise type(answer)(f"{answer} (see {self.log})")
        return answer

    def stop(self) -> None:
        if not self._pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._pipe.close()  # last, or the arm could log the closed pipe as an error


def _serve(pipe: Connection) -> None:
    try:
        job, arguments = pipe.recv()
        from radiance_hooks.bench.engine import Engine

        engine = Engine(job, arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(engine, method)(*arguments))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            pipe.send(
                error if isinstance(error, BenchError) else BenchError(f"{type(error).__name__}: {error}")
            )
            while True:  # ending with a question unread would reset the connection, and lose the error
                pipe.recv()
    finally:
        if os.getpgrp() == os.getpid():  # the command is gone: leave no worker on the card
            os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
