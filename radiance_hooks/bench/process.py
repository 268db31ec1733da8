"""An arm in a process of its own. `python -m` of this module is the other end of the pipe."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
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


class Child:
    """`python -m` of a module, whose only argument is its end of a pipe. `options` are those of `Popen`."""

    def __init__(self, module: str, **options: Any) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], **options
            )

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it may have left its error in the pipe
            self.pipe.send(message)

    def receive(self) -> Any:
        """Raises the error that it sent instead of an answer."""
        try:
            while not self.pipe.poll(1):
                if self.process.poll() is not None:  # a worker may still hold the pipe open
                    raise EOFError
            answer = self.pipe.recv()
        except (EOFError, OSError):
            answer = BenchError(f"its process ended with the code {self.process.wait()}")
        if isinstance(answer, BenchError):
            raise answer
        return answer


class ArmProcess:
    """Starts at once and does not wait. vLLM's output goes to `stem`.log, and our events to `stem`.jsonl."""

    def __init__(self, job: Job, arm: Arm, stem: Path) -> None:
        self.arm, self.log, self.events = arm, stem.with_suffix(".log"), stem.with_suffix(".jsonl")
        self._began = time.monotonic()
        self._flags: list[str] | None = None
        with self.log.open("ab") as output:
            self._child = Child(
                __name__,
                env=environment_of(arm) | {"RADIANCE_LOG": str(self.events)},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that stop() reaches every worker
            )
        self._child.send((job, arm))

    def tuned_flags(self) -> list[str]:
        """Those that tuned stock has in this job. The arm tells them before it starts its engine."""
        if self._flags is None:
            self._flags = self._receive()
        return self._flags

    def seconds_to_ready(self) -> float:
        return self.ask("ready_at") - self._began

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the arm's `Engine` or `Client`. The first call waits until that is up."""
        self.tuned_flags()
        self._child.send((method, arguments))
        return self._receive()

    def ran_out_of_memory(self) -> bool:
        return b"out of memory" in self.log.read_bytes()

    def stop(self) -> None:
        if not self._child.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.process.pid, signal.SIGKILL)
            self._child.process.wait()
            self._child.pipe.close()  # last, or the arm could log the closed pipe as an error

    def _receive(self) -> Any:
        try:
            return self._child.receive()
        except BenchError as error:
            raise type(error)(f"{error} (see {self.log})") from None


def _start(job: Job, arm: Arm, pipe: Connection) -> object:
    if job.http:
        from radiance_hooks.bench.client import Client

        return Client(job, arm, pipe.send)
    if job.trace:
        from radiance_hooks.bench.replay import Replay

        return Replay(job, arm, pipe.send)
    from radiance_hooks.bench.engine import Engine

    return Engine(job, arm, pipe.send)


def _serve(pipe: Connection) -> None:
    try:
        job, arm = pipe.recv()
        engine = _start(job, arm, pipe)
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
