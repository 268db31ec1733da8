"""4-bit routed experts of the 35B-A3B under CUDA graphs: each tiling of the Hopper kernel, and the portable one.

    python benchmarks/four_bit_experts.py [FORMAT] [--tokens 1,8,256] [--tune]

The times include sorting the tokens by expert and the weighted sum, but not the router.
"""

import argparse
import copy
import functools
import itertools
from collections.abc import Iterator

import torch
from timing import describe_machine, time_graph

from radiance_hooks.testing.moe_blocks import FOUR_BIT, random_block
from radiance_kernels.moe.four_bit import ChosenExperts, gemms
from radiance_kernels.moe.four_bit.hopper import TILINGS, Stream, Tiling

EXPERTS, TOP_K, HIDDEN, WIDTH = 256, 8, 2048, 512
FEW = (1, 256, 2), (1, 256, 4), (1, 256, 8), (1, 512, 2), (1, 512, 4), (2, 128, 3), (2, 256, 2), (2, 256, 4)
MANY = (1, 128, 3), (2, 128, 2), (2, 128, 3), (2, 128, 4), (2, 256, 2), (4, 128, 2), (4, 128, 3)


def running(kernels: ChosenExperts, both: gemms.Gemms) -> ChosenExperts:
    other = copy.copy(kernels)
    other.gemms, other.token_buckets = (both,), (1,)
    return other


def routed(tokens: int) -> tuple[torch.Tensor, ...]:
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device="cuda").bfloat16(), ids.int(), weights


def microseconds(kernels: ChosenExperts, tokens: int) -> float:
    """The experts take 400 MB, so few of them come from the cache. A wrong result stops the run."""
    torch.manual_seed(0)
    steps = [routed(tokens) for _ in range(max(2, 32 // tokens))]
    expected = running(kernels, gemms.portable_gemms(kernels.experts, TOP_K, 16))(*steps[0]).float()
    if not (kernels(*steps[0]) - expected).norm() < 0.01 * expected.norm():
        raise ArithmeticError(f"the Hopper kernel and the portable one disagree at {tokens} tokens")
    return time_graph([functools.partial(kernels, *step) for step in steps], replays=8).median


def candidates(tokens: int) -> Iterator[Tiling]:
    """Both GEMMs in turn try each stream, for the sizes of group that could suit so many tokens."""
    share = max(4, tokens * TOP_K / EXPERTS)
    for start in TILINGS.values():
        if min(share / 2, 32) <= start.columns <= 4 * share - 1:
            streams = itertools.starmap(Stream, FEW if start.columns <= 16 else MANY)
            for stream in streams:
                yield from (start._replace(gate_up=stream), start._replace(down=stream))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("format", nargs="?", choices=FOUR_BIT, default="int4")
    parser.add_argument("--tokens", default="1,8,64,256,512,1024,4096")
    parser.add_argument("--tune", action="store_true", help="time other tilings instead")
    chosen = parser.parse_args()
    print(describe_machine())
    experts = random_block("cuda", chosen.format, EXPERTS, TOP_K, HIDDEN, WIDTH).routed
    kernels = ChosenExperts(experts, TOP_K)  # type: ignore[arg-type]
    for tokens in map(int, chosen.tokens.split(",")):
        portable = gemms.portable_gemms(kernels.experts, TOP_K, 16 if tokens <= 512 else 64)
        ours, plain = (microseconds(each, tokens) for each in (kernels, running(kernels, portable)))
        print(f"{tokens} tokens (us): Hopper {ours:.1f}, portable {plain:.1f}", flush=True)
        for tiling in dict.fromkeys(candidates(tokens) if chosen.tune else ()):
            taken = microseconds(running(kernels, gemms.tiled(kernels.experts, TOP_K, tiling)), tokens)
            print(f"{tokens} tokens: {taken:.1f} us with {tiling}", flush=True)


if __name__ == "__main__":
    main()
