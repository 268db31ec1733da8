"""One MoE block under CUDA graphs: ours, our portable path, vLLM's Triton experts and FlashInfer's `mono_moe`.

    python benchmarks/moe_block.py [MODEL ...] [--tokens 1,2,4] [--tune]

Ours includes the router and the shared expert. The other two are given the logits, and have no shared expert.
"""

import argparse
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from timing import describe_machine, time_graph
from torch import Tensor

from radiance_hooks.testing.moe_blocks import random_block
from radiance_kernels.moe import Experts, MoeBlock, hopper, portable, single

MODELS: dict[
    str, tuple[Any, ...]
] = {  # the format, the experts, top-k, the hidden size and an expert's width
    "35b": ("block", 256, 8, 2048, 512),
    "35b-fp8": ("row", 256, 8, 2048, 512),
    "35b-bf16": ("16-bit", 256, 8, 2048, 512),
    "122b": ("block", 256, 8, 3072, 1024),
    "397b": ("block", 512, 10, 4096, 1024),
    "397b-tp8": ("block", 512, 10, 4096, 128),
}
CALLS, WEIGHTS = 40, 6e9  # The layers have so many weights in all, so that none comes from the cache.
SKEW = 1.2  # of the experts' popularity, as a share of a token's own spread. 8 tokens then choose about 35 of 256.

Run = Callable[[MoeBlock, Tensor, Tensor], object]


def microseconds(run: Run, blocks: list[MoeBlock], tokens: int, skew: float = 0.0) -> float:
    """A skew is a direction that all of a call's tokens share."""
    generator, hidden = torch.Generator("cuda").manual_seed(0), blocks[0].router.weight.shape[1]
    own, common = (
        torch.randn(CALLS, count, hidden, device="cuda", generator=generator) for count in (tokens, 1)
    )
    inputs = ((own + skew * common) / (1 + skew**2) ** 0.5).bfloat16()
    calls = []
    for x, block in zip(inputs, itertools.cycle(blocks)):
        logits = x @ block.router.weight.T
        calls.append(lambda block=block, x=x, logits=logits: run(block, x, logits))
    return time_graph(calls, replays=12).median


def ours(block: MoeBlock, x: Tensor, logits: Tensor) -> object:
    return block(x)


def vllms(block: MoeBlock, x: Tensor, logits: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe import config, fused_experts, fused_topk

    experts, quantisation = cast(Experts, block.routed), None
    if experts.scale_rows:
        kind = (
            {"block_shape": [128, 128]}
            if experts.scale_rows > 1
            else {"per_act_token_quant": True, "per_out_ch_quant": True}
        )
        quantisation = config.fp8_w8a8_moe_quant_config(experts.gate_up_scale, experts.down_scale, **kind)
    weights, ids, _ = fused_topk(x, logits, block.router.top_k, True)
    return fused_experts(x, experts.gate_up, experts.down, weights, ids, quant_config=quantisation)


def flashinfers(blocks: list[MoeBlock]) -> Run:
    """It reads gate and up in a layout of its own."""
    from flashinfer.fused_moe import monomoe

    scratch = monomoe.alloc_scratchpad(torch.device("cuda"))
    packed = {id(block): monomoe.interleave_for_tma_wgmma_up(block.routed.gate_up) for block in blocks}

    def run(block: MoeBlock, x: Tensor, logits: Tensor) -> Tensor:
        experts = cast(Experts, block.routed)
        weights = packed[id(block)], experts.gate_up_scale, experts.down, experts.down_scale
        return monomoe.mono_moe(
            x, logits, *weights, block.router.top_k, scratchpad=scratch, interleave_up=False
        )

    return run


def launched_by(make: Callable[..., Any], plan: object, blocks: list[MoeBlock]) -> list[MoeBlock]:
    others = [copy.copy(block) for block in blocks]
    for block in others:
        block.launches = {64: make(block.router, block.routed, block.shared, plan)}
    return others


def compare(name: str, blocks: list[MoeBlock], counts: list[int]) -> None:
    mono = flashinfers(blocks) if name == "35b" else None
    for tokens, skew in itertools.product(counts, (0.0, SKEW)):
        if tokens > 1 or not skew:
            arms: dict[str, tuple[Run, list[MoeBlock]]] = {"ours": (ours, blocks), "vLLM": (vllms, blocks)}
            arms["portable"] = ours, launched_by(portable.launch, 16 if tokens <= 16 else 64, blocks)
            arms |= {"mono_moe": (mono, blocks)} if mono and tokens <= 8 else {}
            times = (f"{arm} {microseconds(*how, tokens, skew):.1f}" for arm, how in arms.items())
            print(
                f"{name}, {tokens} tokens, {'skewed' if skew else 'uniform'} (us): {', '.join(times)}",
                flush=True,
            )


def choices(tokens: int) -> dict[str, Iterator[Any]]:
    """For each field of a plan, the values to try."""
    if tokens == 1:
        first = (
            (16384, 16, 4, 2),
            (16384, 16, 4, 4, 96),
            (8192, 16, 4, 4),
            (8192, 16, 4, 2),
            (8192, 16, 2, 2),
            (4096, 16, 4, 4),
        )
        second = (
            (2048, 4, 4, 4),
            (4096, 4, 4, 4),
            (2048, 8, 4, 2),
            (2048, 8, 2, 2),
            (4096, 8, 8, 2),
            (8192, 8, 8, 2),
        )
        return {
            "gate_up": itertools.starmap(single.Tile, first),
            "down": itertools.starmap(single.Tile, second),
        }
    streams = (16, 2, 4), (16, 2, 10), (16, 4, 8), (32, 2, 8), (32, 4, 12), (8, 2, 4), (8, 4, 8)
    return {
        "columns": iter([8, 16]),
        **{field: itertools.starmap(hopper.Stream, streams) for field in ("gate_up", "down")},
    }


def tune(name: str, blocks: list[MoeBlock], tokens: int) -> None:
    """One field after the other. The winners belong in `radiance_kernels.moe.hopper`."""
    make, best = (single.Single, single.Plan()) if tokens == 1 else (hopper.grouped, hopper.plan_for(tokens))

    def time(plan: Any) -> float:
        taken = microseconds(ours, launched_by(make, plan, blocks), tokens)
        print(f"{name}, {tokens} tokens: {taken:.2f} us with {plan}", flush=True)
        return taken

    least = time(best)
    for field, values in choices(tokens).items():
        least, best = min(
            [
                (least, best),
                *((time(plan), plan) for plan in (best._replace(**{field: value}) for value in values)),
            ],
            key=lambda pair: pair[0],
        )
    print(f"{name}, {tokens} tokens: the best is {best}, with {least:.2f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["35b"], help=", ".join(MODELS))
    parser.add_argument("--tokens", default="1,2,4,8,16,32,64")
    parser.add_argument("--tune", action="store_true", help="time other tiles instead")
    chosen = parser.parse_args()
    print(describe_machine())
    counts = list(map(int, chosen.tokens.split(",")))
    for name in chosen.models:
        _, count, _, hidden, width = MODELS[name]
        layers = math.ceil(WEIGHTS / (3 * count * hidden * width))
        blocks = [random_block("cuda", *MODELS[name], seed=seed) for seed in range(layers)]
        if not chosen.tune:
            compare(name, blocks, counts)
        for tokens in counts * chosen.tune:
            tune(name, blocks, tokens)


if __name__ == "__main__":
    main()
