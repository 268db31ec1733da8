"""One MoE block under CUDA graphs, with uniform and with skewed routing: ours and vLLM's Triton experts.

    python benchmarks/moe_block.py [MODEL ...] [--tokens 1,2,4] [--tune]

Ours includes the router, and the shared expert unless the weights have four bits. vLLM's is given the logits, has
no shared expert, and is not timed in four bits. `--tune` rewrites these models' rows in the tables of plans.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from timing import describe_machine, time_graph
from torch import Tensor

from radiance_hooks.bench.random_weights import SKEW
from radiance_hooks.testing.moe_blocks import FOUR_BIT, random_block
from radiance_kernels import reference
from radiance_kernels.gemm.plans import Plan, Row
from radiance_kernels.moe import Experts, MoeBlock, plans


class Model(NamedTuple):
    weights: str
    experts: int
    top_k: int
    hidden: int
    width: int  # of an expert, on one rank


SIZES = {"35b": (256, 8, 2048, 512), "122b": (256, 8, 3072, 1024), "397b": (512, 10, 4096, 1024)}
FORMATS = {"": "block", "-fp8": "row", "-bf16": "16-bit", "-int4": "int4", "-nvfp4": "nvfp4"}
MODELS = {
    name + suffix + f"-tp{ranks}" * (ranks > 1): Model(weights, experts, top_k, hidden, width // ranks)
    for name, (experts, top_k, hidden, width) in SIZES.items()
    for suffix, weights in FORMATS.items()
    for ranks in (1, 2, 4, 8)
    if width // ranks >= 128
}
TOKENS = 1, 4, 8, 16, 64, 256, 1024, 2048, 4096
WEIGHTS = 1.5e9  # The total over all layers. It is large so that few weights come from the L2 cache.

Run = Callable[[MoeBlock, Tensor, Tensor], object]


def microseconds(run: Run, blocks: list[MoeBlock], tokens: int) -> list[float]:
    """With uniform routing, and with a direction that all of a call's tokens share."""
    generator, hidden = torch.Generator("cuda").manual_seed(0), blocks[0].router.weight.shape[1]
    calls = 32 if tokens <= 16 else 8 if tokens <= 256 else 2
    own, common = (
        torch.randn(calls, count, hidden, device="cuda", generator=generator) for count in (tokens, 1)
    )
    times = []
    for skew in 0, SKEW:
        inputs = zip(((own + skew * common) / (1 + skew**2) ** 0.5).bfloat16(), itertools.cycle(blocks))
        steps = [functools.partial(run, block, x, x @ block.router.weight.T) for x, block in inputs]
        times.append(round(time_graph(steps, replays=4).median, 1))
    return times


def ours(block: MoeBlock, x: Tensor, logits: Tensor) -> object:
    return block(x)


def vllms(block: MoeBlock, x: Tensor, logits: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe import config, fused_experts, fused_topk

    experts, quantisation = cast(Experts, block.routed), None
    if experts.scale_rows:
        by_row = {"per_act_token_quant": True, "per_out_ch_quant": True}
        kind = {"block_shape": [128, 128]} if experts.scale_rows > 1 else by_row
        quantisation = config.fp8_w8a8_moe_quant_config(experts.gate_up_scale, experts.down_scale, **kind)
    weights, ids, _ = fused_topk(x, logits, block.router.top_k, True)
    return fused_experts(x, experts.gate_up, experts.down, weights, ids, quant_config=quantisation)


def try_out(name: str, counts: list[int]) -> None:
    """Compiles every candidate, and compares its first tokens with float64. A wrong result stops the run."""
    model = MODELS[name]
    block = random_block("cuda", *model)
    for tokens in counts:
        x = torch.randn(tokens, model.hidden, device="cuda").bfloat16()
        logits, weights = block.score(x), (block.router, block.routed, block.shared)
        expected = reference.moe_block(*weights, x[:2], logits[:2], quantise=block.quantises(tokens)).out
        for plan in plans.candidates(block.routed, model.top_k, tokens):
            block.use({tokens: plan})
            if not (block(x, logits).out[:2] - expected).norm() < 0.03 * expected.norm():
                raise ArithmeticError(f"{plan} gives a wrong result for {name} at {tokens} tokens")
        if model.weights not in FOUR_BIT:
            vllms(block, x, logits[:, : model.experts].contiguous())


def race(name: str, blocks: list[MoeBlock], tokens: int, entrants: list[Plan]) -> Row:
    """Times each plan, or without `entrants` the table's. Uniform and skewed routing count equally."""
    model, found = MODELS[name], {}
    stock = [0.0] if model.weights in FOUR_BIT else microseconds(vllms, blocks, tokens)
    for plan in entrants or [plans.table_of(blocks[0].routed).row_for(tokens, *model[3:]).plan]:
        for block in blocks * bool(entrants):
            block.use({tokens: plan})
        found[plan] = microseconds(ours, blocks, tokens)
        print(
            f"{name}, {tokens} tokens (us): ours {found[plan]} with {tuple(plan[:4])}, vLLM {stock}",
            flush=True,
        )
    best = min(found, key=lambda plan: math.prod(found[plan]))
    return Row(tokens, best, False, *(round(sum(times) / len(times), 1) for times in (found[best], stock)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["35b"], help=", ".join(MODELS))
    parser.add_argument("--tokens", type=lambda text: list(map(int, text.split(","))), default=list(TOKENS))
    parser.add_argument("--tune", action="store_true")
    chosen = parser.parse_args()
    print(describe_machine())
    if chosen.tune:
        with multiprocessing.get_context("spawn").Pool(4, maxtasksperchild=1) as pool:
            pool.starmap(try_out, [(name, chosen.tokens) for name in chosen.models], chunksize=1)
    for name in chosen.models:
        measure(name, chosen.tokens, chosen.tune)


def measure(name: str, counts: list[int], tunes: bool) -> None:
    model = MODELS[name]
    layers = math.ceil(WEIGHTS / (3 * model.experts * model.hidden * model.width))
    blocks = [random_block("cuda", *model, seed=seed) for seed in range(layers)]
    rows = [
        race(name, blocks, tokens, plans.candidates(blocks[0].routed, model.top_k, tokens) * tunes)
        for tokens in counts
    ]
    if tunes:
        table = plans.table_of(blocks[0].routed)
        table.shapes[model.hidden, model.width] = rows
        table.write(describe_machine())


if __name__ == "__main__":
    main()
