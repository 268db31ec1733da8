"""Several dry runs for the price of one import of vLLM. Each has a forked process, which it leaves unfit for more."""

import gc
import multiprocessing
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import radiance_hooks
from radiance_hooks.dry_run import compilers, device
from radiance_hooks.dry_run.cards import Card
from radiance_hooks.engine import runtime, versions
from radiance_hooks.engine.errors import describe

Prediction = dict[str, Any]  # or, under the key "error", why there is none


class Runs:
    """Creating one makes this process simulate the card. That cannot be undone."""

    def __init__(self, card: Card) -> None:
        self._card = card
        compilers.switch_off()
        radiance_hooks.install()
        device.pretend(card)
        from radiance_hooks.dry_run import engine, prediction, server

        self._engine, self._prediction, self._takes_images = engine, prediction, server.takes_images
        engine.warm_up()
        gc.freeze()  # or each fork would copy every page while it collects garbage

    def predict(self, model: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Prediction:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=self._run, args=(model, arguments, variables, sender)
        )
        with receiver:
            with sender:
                child.start()
            try:
                return receiver.recv()
            except EOFError:
                child.join()
                return {"error": f"the dry run ended with the status {child.exitcode}"}
            finally:
                child.kill()  # vLLM's shutdown would ask the card to finish its work
                child.join()

    def _run(
        self, model: str, arguments: Sequence[str], variables: Mapping[str, str], sender: Connection
    ) -> None:
        vllm = f"vLLM {versions.installed('vllm')}"
        problem = f"{vllm} does not accept the config of {model}" + " with these arguments" * bool(arguments)
        config = None
        try:
            os.environ.update(variables)
            runtime.refresh()
            config = self._engine.configure(model, arguments)
            problem = f"{vllm} cannot build {model} for the {self._card.name} in a dry run"
            worker = self._engine.start(config)
            assert runtime.engine is not None
            found = self._prediction.of(runtime.engine, worker, arguments)
        except Exception as error:
            found = failure(problem, error)
            found["fails_with_images"] = config is not None and self._takes_images(config)
        sys.stdout.flush()
        sender.send(found)


def failure(problem: str, error: Exception) -> Prediction:
    traceback.print_exception(error)
    return {"error": f"{problem}: {describe(error)}"}
