"""Real vLLM engines with random weights, side by side on one card.

Every arm is a process of its own. All start together; then they take turns, so that drift in the card's
clocks falls on all alike. An arm whose hooks did not fire is refused.
"""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import radiance_hooks

STOCK = "stock"
SPEED_HOOKS = (
    "fused_quant",
    "attn_quant",
    "mxfp4_w4a8",
    "gdn_merge",
    "draft_head",
)  # off unless an arm names them


@dataclass(frozen=True)
class Arm:
    """The hooks that are switched on and must fire, and further variables. With no hook, it is stock vLLM."""

    hooks: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    speculative: dict[str, Any] = field(default_factory=dict)  # more of vLLM's speculative config


@dataclass(frozen=True)
class Case:
    """A model's `config.json`, and the arms that run beside stock. `arguments` go to every arm's `LLM`."""

    config: dict[str, Any]
    arms: dict[str, Arm]
    kv_cache_gib: float = 1
    drafts: int = 0
    batches: tuple[int, ...] = (1, 8, 32)
    prefills: tuple[int, ...] = (4096,)
    arguments: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


class Engine:
    """One arm's engine, inside its process."""

    def __init__(self, case: Case, arm: Arm, folder: str) -> None:
        import torch
        from vllm import LLM

        Path(folder, "config.json").write_text(json.dumps(case.config))
        sizes = {batch * tokens for batch in case.batches for tokens in (1, case.drafts + 1)}
        sizes |= {tokens for tokens in case.prefills if tokens <= 512}  # as far as vLLM captures by default
        arguments = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": max(case.prefills) + 512,
            "max_num_seqs": max(case.batches),
            "max_num_batched_tokens": max(*case.prefills, *sizes),
            "gpu_memory_utilization": 0.02,
            "kv_cache_memory_bytes": int(case.kv_cache_gib * 2**30),
            "additional_config": {"gdn_prefill_backend": "triton"},
            "compilation_config": {"cudagraph_capture_sizes": sorted(sizes)},
        }
        if case.drafts:
            mtp = {"method": "mtp", "num_speculative_tokens": case.drafts}
            arguments["speculative_config"] = mtp | arm.speculative
        self.engine = LLM(folder, **arguments | case.arguments).llm_engine
        torch.cuda.empty_cache()  # vLLM sizes its cache by what serving needs, not by what loading did
        torch.cuda.reset_peak_memory_stats()
        for batch in case.batches:
            self._steps(batch, 32, 16)
        for tokens in case.prefills:
            self.prefill(tokens)

    def fired(self) -> list[str]:
        return [name for name, status in radiance_hooks.status().items() if status.state == "fired"]

    def decode(self, batch: int) -> float:
        return statistics.median(self._steps(batch, 32, 64))

    def prefill(self, tokens: int) -> float:
        return statistics.median(sum(self._steps(1, tokens, 1)) for _ in range(3))

    def memory(self) -> float:
        import torch

        return torch.cuda.max_memory_reserved() / 2**20

    def profile(self, prompt: int, tokens: int) -> list[tuple[float, float, str]]:
        """Each kernel's launches and microseconds per generated token."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._steps(1, prompt, tokens)
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
        return [
            (k.count / tokens, k.device_time_total / tokens, k.key) for k in kernels if k.device_time_total
        ]

    def machine(self) -> str:
        from timing import describe_machine

        return describe_machine()

    def _steps(self, batch: int, prompt: int, tokens: int) -> list[float]:
        """Milliseconds for each engine step of a batch of requests."""
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0, detokenize=False)
        for request in range(batch):
            ids = [(7 * request + at) % 1000 + 3 for at in range(prompt)]
            self.engine.add_request(str(request), {"prompt_token_ids": ids}, sampling)
        times = []
        while self.engine.has_unfinished_requests():
            start = time.perf_counter()
            self.engine.step()
            times.append(1e3 * (time.perf_counter() - start))
        return times


def _serve(pipe: Connection, case: Case, arm: Arm) -> None:
    os.dup2(2, 1)  # stdout is for the table
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ |= {
        f"RADIANCE_HOOK_{name.upper()}": str(name in arm.hooks) for name in {*SPEED_HOOKS, *arm.hooks}
    }
    os.environ |= case.environment | arm.environment | {"RADIANCE_HOOKS": "1" if arm.hooks else "0"}
    radiance_hooks.install()
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(case, arm, folder)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(engine, method)(*arguments))


class Comparison:
    """A context manager. It starts a case's arms without waiting for them, and ends them on the way out."""

    def __init__(self, name: str, case: Case) -> None:
        self.name, self.case, self.arms = name, case, {STOCK: Arm()} | case.arms
        self._pipes: dict[str, Connection] = {}
        self._processes: list[multiprocessing.process.BaseProcess] = []

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("spawn")
        for name, arm in self.arms.items():
            self._pipes[name], theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs, self.case, arm)))
            self._processes[-1].start()
            theirs.close()
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()

    def refusal(self) -> str | None:
        """Waits for every arm. Returns why they cannot be compared, if so."""
        return "; ".join(filter(None, map(self._refusal, self.arms))) or None

    def report(self, rounds: int, profile: bool = False) -> None:
        print(f"\n{self.name}: {self._ask(STOCK, 'machine')}; median (lowest to highest) of {rounds} rounds")
        measures: dict[str, tuple[Any, ...]] = {
            **{f"decode step, batch {batch}, ms": ("decode", batch) for batch in self.case.batches},
            **{f"prefill, {tokens} tokens, ms": ("prefill", tokens) for tokens in self.case.prefills},
            "peak memory, MiB": ("memory",),
        }
        for label, call in measures.items():
            turns = [{arm: self._ask(arm, *call) for arm in self.arms} for _ in range(rounds)]
            stock = statistics.median(turn[STOCK] for turn in turns)
            for arm in self.arms:
                values = [turn[arm] for turn in turns]
                middle, spread = statistics.median(values), f"({min(values):.3f} to {max(values):.3f})"
                print(f"{label:28} {arm:20} {middle:10.3f} {spread:26} stock / this {stock / middle:.3f}")
        if profile:
            self._list_kernels("decode", 1, 50)
            self._list_kernels("prefill", max(self.case.prefills), 1)

    def _list_kernels(self, label: str, prompt: int, tokens: int) -> None:
        for arm in self.arms:
            kernels = self._ask(arm, "profile", prompt, tokens)
            print(f"\n{self.name}, {arm}, {label}: {sum(kernel[0] for kernel in kernels):.0f} launches")
            for launches, microseconds, kernel in kernels[:16]:
                print(f"{launches:7.1f} x {microseconds:8.0f} us  {kernel[:80]}")

    def _refusal(self, arm: str) -> str | None:
        try:
            fired = self._ask(arm, "fired")
        except (EOFError, OSError):
            return f"the arm {arm!r} did not start: see stderr"
        if fired and not self.arms[arm].hooks:
            return f"hooks fired in the arm {arm!r}: {fired}"
        missing = [name for name in self.arms[arm].hooks if name not in fired]
        return f"{', '.join(missing)} never fired in the arm {arm!r}" if missing else None

    def _ask(self, arm: str, method: str, *arguments: Any) -> Any:
        self._pipes[arm].send((method, arguments))
        return self._pipes[arm].recv()
