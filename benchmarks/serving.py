"""Decode step, prefill and memory of stock vLLM beside the hooks, on one card in one run.

    python benchmarks/serving.py [CASE ...] [--profile]

Every arm is a process with its own engine and random weights. All start together; then they take turns, so
that drift in the card's clocks falls on all alike. An arm whose hooks did not fire is refused.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import radiance_hooks

HOOKS = ("fused_quant", "attn_quant")
ON = {f"RADIANCE_HOOK_{name.upper()}": "1" for name in HOOKS}
PREFILL_TOKENS = 4096
QWEN_27B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "vocab_size": 248320,
    "eos_token_id": 2,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "linear_num_key_heads": 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "tie_word_embeddings": False,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
GENERIC = {"Qwen3_5ForCausalLM": "vllm.model_executor.models.qwen3_5:Qwen3_5ForCausalLM"}


@dataclass(frozen=True)
class Case:
    """With fewer than 64 layers the vocabulary shrinks in proportion, so the head keeps its share of a step."""

    weights: str = "fp8"
    layers: int = 64
    drafts: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    arms: dict[str, dict[str, str]] = field(default_factory=lambda: {"hooks": ON})


CASES = {
    "fp8": Case(),
    "block": Case("block_fp8", layers=12),
    "compiled": Case(
        layers=12,
        arguments={"model_class_overrides": GENERIC},
        environment={"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"},
    ),
    "mtp": Case(
        layers=12,
        drafts=3,
        arms={"hooks": ON, "hooks, our GDN norm": ON | {"RADIANCE_HOOK_FUSED_QUANT__GDN_SPECULATIVE": "1"}},
    ),
}


class Arm:
    """One engine. It lives in a process of its own, and `serve` relays calls to it."""

    def __init__(self, case: Case, folder: str) -> None:
        from vllm import LLM

        from radiance_hooks.testing.quantise import FORMATS

        ignore = ["lm_head", "re:.*mtp.*", "re:.*conv1d"] + ["re:.*in_proj_(a|b|ba)$"] * (
            case.weights != "fp8"
        )
        config = QWEN_27B | {
            "num_hidden_layers": case.layers,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (case.layers // 4),
            "vocab_size": 248320 * case.layers // 64,
            "quantization_config": FORMATS[case.weights].config(ignore),
        }
        Path(folder, "config.json").write_text(json.dumps(config))
        sizes = [batch * (case.drafts + 1) for batch in (1, 8, 32)]
        arguments = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": 4608,
            "max_num_seqs": 32,
            "max_num_batched_tokens": PREFILL_TOKENS,
            "gpu_memory_utilization": 0.02,
            "kv_cache_memory_bytes": (case.layers * (1 + case.drafts) << 30) // 8,
            "additional_config": {"gdn_prefill_backend": "triton"},
            "compilation_config": {"cudagraph_capture_sizes": sorted({1, 8, 32, *sizes})},
        }
        if case.drafts:
            arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": case.drafts}
        self.engine = LLM(folder, **arguments, **case.arguments).llm_engine
        for batch in (1, 8, 32):
            self._steps(batch, 32, 16)
        self.prefill()

    def fired(self) -> list[str]:
        return [name for name, status in radiance_hooks.status().items() if status.state == "fired"]

    def decode(self, batch: int) -> float:
        return statistics.median(self._steps(batch, 32, 64))

    def prefill(self) -> float:
        return statistics.median(sum(self._steps(1, PREFILL_TOKENS, 1)) for _ in range(3))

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


def serve(pipe: Connection, case: Case, switches: dict[str, str]) -> None:
    os.dup2(2, 1)  # stdout is for the table
    os.environ |= switches | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "RADIANCE_HOOKS": "1" if switches else "0",
    }
    os.environ |= case.environment | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    radiance_hooks.install()
    with tempfile.TemporaryDirectory() as folder:
        arm = Arm(case, folder)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(arm, method)(*arguments))


def ask(pipe: Connection, method: str, *arguments: Any) -> Any:
    pipe.send((method, arguments))
    return pipe.recv()


def refusal(arm: str, pipe: Connection) -> str | None:
    try:
        fired = ask(pipe, "fired")
    except (EOFError, OSError):
        return f"the arm {arm!r} did not start: see stderr"
    if arm == "stock":
        return f"hooks fired in the stock arm: {fired}" if fired else None
    missing = [name for name in HOOKS if name not in fired]
    return f"{', '.join(missing)} never fired in the arm {arm!r}" if missing else None


def compare(name: str, arms: dict[str, Connection], rounds: int, profile: bool) -> None:
    print(f"\n{name}: {ask(arms['stock'], 'machine')}; median (lowest to highest) of {rounds} rounds")
    measures: dict[str, tuple[Any, ...]] = {f"decode step, batch {b}, ms": ("decode", b) for b in (1, 8, 32)}
    measures |= {f"prefill, {PREFILL_TOKENS} tokens, ms": ("prefill",), "peak memory, MiB": ("memory",)}
    for label, call in measures.items():
        turns = [{arm: ask(pipe, *call) for arm, pipe in arms.items()} for _ in range(rounds)]
        stock = statistics.median(turn["stock"] for turn in turns)
        for arm in arms:
            values = [turn[arm] for turn in turns]
            middle = statistics.median(values)
            spread = f"({min(values):.3f} to {max(values):.3f})"
            print(f"{label:28} {arm:20} {middle:10.3f} {spread:26} stock / this {stock / middle:.3f}")
    for label, shape in (("decode", (1, 50)), ("prefill", (PREFILL_TOKENS, 1))) if profile else ():
        for arm, pipe in arms.items():
            kernels = ask(pipe, "profile", *shape)
            print(f"\n{name}, {arm}, {label}: {sum(kernel[0] for kernel in kernels):.0f} launches")
            for launches, microseconds, kernel in kernels[:16]:
                print(f"{launches:7.1f} x {microseconds:8.0f} us  {kernel[:80]}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: fp8)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list each arm's kernels")
    chosen = parser.parse_args()
    if unknown := set(chosen.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, dict[str, Connection]] = {}
    processes = []
    try:
        for name in chosen.cases or ["fp8"]:
            for arm, switches in {"stock": {}, **CASES[name].arms}.items():
                pipes.setdefault(name, {})[arm], theirs = context.Pipe()
                processes.append(context.Process(target=serve, args=(theirs, CASES[name], switches)))
                processes[-1].start()
                theirs.close()
        refused = {name: [*filter(None, map(refusal, arms, arms.values()))] for name, arms in pipes.items()}
        for name, arms in pipes.items():
            if refused[name]:
                print(f"\n{name}: refused: {'; '.join(refused[name])}")
            else:
                compare(name, arms, chosen.rounds, chosen.profile)
        return int(any(refused.values()))
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    sys.exit(main())
