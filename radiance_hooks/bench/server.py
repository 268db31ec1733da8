"""`vllm serve` with bench's defaults. `python -m` of this module is the server of a `client.Client`."""

import argparse
import dataclasses
import json
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from radiance_hooks.bench import cache, presets, probes, random_weights, start
from radiance_hooks.bench.job import ArgumentError, BenchError

_DEMAND = "BENCH_CACHE_DEMAND"  # a name that began with RADIANCE_ would start the hooks in a stock server
_ACCESS = "uds", "api_key", "ssl_keyfile", "ssl_certfile"  # the clients speak plain HTTP on loopback


class Extension(random_weights.Extension):
    """vLLM takes only one worker extension, so this one also brings the presets' load format."""

    def bench_probe(self, name: str, *arguments: str) -> dict[str, Any]:
        return {"answer": getattr(probes, name)(self, *map(json.loads, arguments))}


def _serve(pipe: Connection) -> None:
    """Sends the tuned flags and the port, and after that this process's hooks whenever it is asked."""
    from vllm.entrypoints.cli import main, serve

    job, arm = pipe.recv()
    try:
        settled = start.settle(job, arm.arguments, arm.tuned)
        given = settled.given
        if given.worker_extension_cls not in ("", None, presets.EXTENSION):
            raise ArgumentError("--http needs --worker-extension-cls for itself")
        if given.skip_tokenizer_init:
            raise ArgumentError("--http needs a tokenizer: leave out --skip-tokenizer-init")
    except BenchError as error:
        pipe.send(error)
        raise
    pipe.send(settled.flags)
    os.environ[_DEMAND] = json.dumps(settled.demand and dataclasses.asdict(settled.demand))
    _fix_cache()
    run = serve.ServeSubcommand.cmd

    def run_as_settled(arguments: argparse.Namespace) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            host, port = probe.getsockname()
        extension = f"{__package__}.server.{Extension.__name__}"
        plain = dict.fromkeys(_ACCESS)
        vars(arguments).update(vars(given) | plain, host=host, port=port, worker_extension_cls=extension)
        pipe.send(port)
        threading.Thread(target=_tell_hooks, args=[pipe], daemon=True).start()
        run(arguments)

    serve.ServeSubcommand.cmd = staticmethod(run_as_settled)
    sys.argv = ["vllm", "serve", job.model, *job.arguments, *arm.arguments]
    main.main()


def _tell_hooks(pipe: Connection) -> None:
    while pipe.recv():
        pipe.send(probes.hooks())


def _fix_cache() -> None:
    if demand := json.loads(os.environ[_DEMAND]):
        cache.fix_cache(cache.Demand(**demand))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
elif __name__ == "__mp_main__":
    # The engine's process, which sizes the cache, imports its parent's main module.
    _fix_cache()
