"""The card's time for sampling one step from Qwen's vocabulary: `fused_sampler` beside vLLM's own sampler.

    python benchmarks/sampler.py [SETTINGS ...]

Both run under CUDA graphs, so the launches cost the CPU nothing here. No request has a seed.
"""

import argparse
import functools
from typing import Any

import torch
from timing import describe_machine, time_graph

from radiance_hooks.testing.samplers import Samplers

VOCABULARY = 248320
QWEN = {"top_k": 20, "top_p": 0.95}
SETTINGS: dict[str, dict[str, Any]] = {
    "qwen": QWEN | {"presence_penalty": 1.5},
    "top-k": QWEN,
    "top-k-64": {"top_k": 64, "top_p": 0.95},
    "bias": QWEN | {"presence_penalty": 1.5, "logit_bias": {7: -5.0}},
    "temperature": {"temperature": 0.7},
    "plain": {},
    "greedy": {"temperature": 0},
}
SIZES = (1, 0), (64, 0), (1, 7), (4, 7), (8, 7)  # requests and drafts


def compare(settings: dict[str, Any], requests: int, drafts: int) -> tuple[float, float]:
    likely = torch.randint(VOCABULARY, (200,), device="cuda")
    samplers, rows, steps = (
        Samplers([settings] * requests, VOCABULARY, drafts, likely),
        requests * (drafts + 1),
        [],
    )
    for position in range(64, 70):
        logits = 2 * torch.randn(rows, VOCABULARY, device="cuda")
        logits[:, likely] += 10
        steps.append(samplers.step(logits.bfloat16(), logits.argmax(1).roll(1), position))
    arms = samplers.stock, lambda step: samplers.ours(step) or samplers.stock(step)
    stock, ours = (time_graph([functools.partial(arm, step) for step in steps], 12).median for arm in arms)
    return stock, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "settings", nargs="*", metavar="SETTINGS", default=list(SETTINGS), help=", ".join(SETTINGS)
    )
    print(describe_machine())
    for name in parser.parse_args().settings:
        for requests, drafts in SIZES:
            stock, ours = compare(SETTINGS[name], requests, drafts)
            times = f"stock {stock:.1f} us, ours {ours:.1f} us, {stock / ours:.2f}x"
            print(f"{name}, {requests} requests, {drafts} drafts: {times}", flush=True)


if __name__ == "__main__":
    main()
