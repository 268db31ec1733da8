"""Decode steps of several real vLLM engines on one card. They take turns, so that drift hits all alike."""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

BATCHES = (1, 8, 32)
Switches = Mapping[str, str]


class Engine:
    """An engine with random weights, in a process of its own. `switches` turn hooks on; without any it is stock."""

    def __init__(self, config: Mapping[str, Any], switches: Switches, **arguments: Any) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs, config, switches, arguments))
        self._process.start()
        theirs.close()

    def step_time(self, batch: int, steps: int, prompt: int = 32) -> float:
        """The median of `steps` decode steps, or with no steps the prefill, in milliseconds."""
        self._pipe.send((batch, steps, prompt))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self._process.kill()


def warm_up(engines: Mapping[str, Engine]) -> None:
    for engine in engines.values():
        for batch in BATCHES:
            engine.step_time(batch, 4)


def compare(
    engines: Mapping[str, Engine], rounds: int = 7, steps: int = 24, prefills: Sequence[int] = ()
) -> None:
    """Print each engine's time, and its change from the first engine's: the median and range over the rounds."""
    cases = {f"decode, batch {batch}": (batch, steps, 32) for batch in BATCHES}
    cases |= {f"prefill, {tokens} tokens": (1, 0, tokens) for tokens in prefills}
    for title, case in cases.items():
        times = [[engine.step_time(*case) for engine in engines.values()] for _ in range(rounds)]
        for at, name in enumerate(engines):
            changes = sorted(100 * (turn[at] / turn[0] - 1) for turn in times)
            change = (
                f"{statistics.median(changes):+.2f}% ({changes[0]:+.2f} to {changes[-1]:+.2f})" if at else ""
            )
            print(
                f"{title:22} {name:24} {statistics.median(turn[at] for turn in times):7.3f} ms  {change}",
                flush=True,
            )


def _serve(
    pipe: Connection, config: Mapping[str, Any], switches: Switches, arguments: dict[str, Any]
) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(
        switches, RADIANCE_HOOKS="1" if switches else "0", VLLM_LOGGING_STREAM="ext://sys.stderr"
    )
    if switches:
        import radiance_hooks

        radiance_hooks.install()
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        usual = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
        usual |= {"max_model_len": 2112, "max_num_seqs": max(BATCHES), "max_num_batched_tokens": 2048}
        usual |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 30}
        usual |= {"compilation_config": {"cudagraph_capture_sizes": [*BATCHES, 128]}}
        engine = LLM(folder, **usual | arguments).llm_engine
    while True:
        try:
            batch, steps, prompt = pipe.recv()
        except EOFError:
            return
        sampling = SamplingParams(max_tokens=steps + 1, ignore_eos=True, temperature=0, detokenize=False)
        for request in range(batch):
            tokens = [(37 * request + at) % 1000 + 3 for at in range(prompt)]
            engine.add_request(str(request), {"prompt_token_ids": tokens}, sampling)
        times = []
        while engine.has_unfinished_requests():
            start = time.perf_counter()
            engine.step()
            times.append(1e3 * (time.perf_counter() - start))
        pipe.send(statistics.median(times) if steps else sum(times))
