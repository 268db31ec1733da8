"""Time the drafter's head and argmax at Qwen3.5-27B's size, beside stock's, under CUDA graphs.

    PYTHONPATH=.:kernels python benchmarks/draft_head.py [--tokens 1 8 32] [--sweep] [--json FILE]

The weights are random, so this measures time and memory and checks the kernels. It says nothing of acceptance.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from timing import copy_bandwidth, describe_machine, time_graph
from torch import Tensor
from torch.nn.functional import linear

import radiance_kernels as kernels
from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead, Shard
from radiance_kernels import reference
from radiance_kernels.draft import coarse_pass
from radiance_kernels.draft.coarse_copy import LEADING, CoarseCopy
from radiance_kernels.draft.coarse_pass import Tile

ROWS, WIDTH, LISTED, CANDIDATES = 248_320, 5120, 32_768, 256
SWEEP = ((128, 4, 3), (128, 4, 4), (128, 8, 4), (64, 4, 4), (64, 2, 4), (256, 8, 3))  # rows, warps, stages
Row = dict[str, Any]


def stock_argmax() -> Callable[[Tensor], Tensor]:
    try:
        from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
    except ModuleNotFoundError as error:
        if not str(error.name).endswith("greedy_argmax"):
            raise
        return functools.partial(torch.argmax, dim=-1)  # what older releases use
    return greedy_argmax


def timed(call: Callable[[], object]) -> Row:
    """Each call reads more than the L2 cache holds, so nothing needs to rotate."""
    return {name: round(value, 1) for name, value in time_graph([call] * 4, replays=12)._asdict().items()}


def agreement(head: DraftHead, weight: Tensor, hidden: Tensor, batch: int) -> float:
    """How often a replayed graph picks the full head's best among the ids that this head may pick."""
    logits = linear(hidden, weight)
    best = (logits if head.listed is None else logits[:, head.listed]).amax(1)
    slot, graph, picked = hidden[:batch].clone(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        tokens = head.top_tokens(slot)
    for part in hidden[: len(hidden) // batch * batch].split(batch):
        slot.copy_(part)
        graph.replay()
        picked.append(tokens.clone())
    chosen = torch.cat(picked)
    got, best = logits.gather(1, chosen[:, None])[:, 0], best[: len(chosen)]
    # Sums in another order may round to the neighbouring value.
    return (got >= best - best.abs() / 128).float().mean().item()


def compare(weight: Tensor, hidden: Tensor, batches: list[int]) -> list[Row]:
    def stock_call(x: Tensor) -> Tensor:
        return argmax(linear(x, weight))

    argmax, listed = stock_argmax(), torch.randperm(ROWS)[:LISTED].tolist()
    stock = {batch: timed(functools.partial(stock_call, hidden[:batch])) for batch in batches}
    rows = [report(head="stock", tokens=batch, **timing) for batch, timing in stock.items()]
    for name, ids, coarse in (
        ("coarse 2-bit", None, Coarse(2, CANDIDATES)),
        ("32k list", listed, None),
        ("coarse 4-bit", None, Coarse(4, CANDIDATES)),
        ("32k list + coarse 2-bit", listed, Coarse(2, CANDIDATES)),
    ):
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        head = DraftHead(Shard(SimpleNamespace(weight=weight), 0, ROWS), ROWS, ids, coarse)
        torch.cuda.synchronize()
        seconds, extra = time.perf_counter() - start, torch.cuda.memory_allocated() - before
        rows.append(report(head=name, extra_gb=round(extra / 1e9, 3), build_s=round(seconds, 1)))
        for batch in batches if name in ("coarse 2-bit", "32k list") else batches[:1]:
            timing = timed(functools.partial(head.top_tokens, hidden[:batch]))
            gain, agrees = stock[batch]["median"] / timing["median"], agreement(head, weight, hidden, batch)
            rows.append(report(head=name, tokens=batch, **timing, gain=round(gain, 2), agrees=agrees))
        for batch in batches * (name == "coarse 2-bit"):
            timing = timed(functools.partial(head.top, hidden[:batch], 16))
            rows.append(report(head=f"{name}, top 16", tokens=batch, **timing))
        del head
    return rows


def sweep(weight: Tensor, hidden: Tensor, batch: int) -> list[Row]:
    """The 2-bit coarse pass alone, in other tiles. Each result must equal the twin's on the last rows."""
    copy, x, rows = CoarseCopy.empty(weight, ROWS, 2), hidden[:batch], []
    codes, scales = copy.codes.random_(-128, 128), copy.scales.uniform_(0.5, 1.5)
    leading = torch.randn(ROWS, LEADING, dtype=torch.bfloat16, device=weight.device)
    expected = reference.coarse_scores(
        x, codes[:, -512:].contiguous(), scales[-512:], 2, leading[-512:]
    ).float()
    call = functools.partial(kernels.coarse_scores, x, codes, scales, 2, leading)
    tokens = next((tile for tile in coarse_pass.TILES if batch <= tile.tokens), coarse_pass.TILES[-1]).tokens
    for settings in SWEEP:
        with mock.patch.object(coarse_pass, "TILES", (Tile(tokens, *settings),)):
            timing, error = timed(call), (call()[:, -512:] - expected).norm() / expected.norm()
        rate, agrees = round(codes.nbytes / timing["median"] / 1e6, 2), float(error < 0.01)
        rows.append(report(tile=[tokens, *settings], tokens=batch, **timing, tb_s=rate, agrees=agrees))
    return rows


def report(**row: Any) -> Row:
    print("  ".join(f"{name}={value}" for name, value in row.items()), flush=True)
    return row


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32], help="batch sizes, up to 256")
    parser.add_argument("--sweep", action="store_true", help="also time other tiles, at the first batch size")
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    arguments = parser.parse_args()
    if not all(1 <= batch <= 256 for batch in arguments.tokens):
        parser.error("--tokens must be from 1 to 256")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    machine = f"{describe_machine()}; copy bandwidth {copy_bandwidth() / 1e12:.2f} TB/s"
    print(f"{machine}\nMicroseconds for head + argmax, {ROWS} x {WIDTH}: median, 10th and 90th percentile")
    torch.manual_seed(0)
    weight = torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)
    hidden = torch.randn(256, WIDTH, dtype=torch.bfloat16, device="cuda")
    linear(hidden, weight)  # so that cuBLAS's workspace does not count as a head's memory
    rows = compare(weight, hidden, arguments.tokens)
    rows += sweep(weight, hidden, arguments.tokens[0]) if arguments.sweep else []
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    if wrong := [row for row in rows if row.get("agrees", 1) < 0.98]:
        raise SystemExit(f"wrong results: {wrong}")


if __name__ == "__main__":
    main()
