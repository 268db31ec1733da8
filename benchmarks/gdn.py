"""One GDN layer's decode step under CUDA graphs, from the convolution to the state: ours and vLLM's ReplaySSM kernels.

    python benchmarks/gdn.py [--heads 48] [--drafts 0,3,7] [--requests 1,8,32] [--tune]

The requests' rings are filled unevenly, so the usual share of them flushes. `--tune` times other tiles too.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from unittest import mock

import torch
from matrices import normal
from timing import describe_machine, time_graph

from radiance_hooks.testing.replayssm import step_with_vllm
from radiance_kernels import gdn
from radiance_kernels.gdn import replay
from radiance_kernels.gdn.replay import Tile

KEYS, DIM, WINDOW, LAYERS = 16, 128, 16, 16
TILES = Tile(16, 1), Tile(32, 2), Tile(32, 4), Tile(64, 2), Tile(64, 4, 168), Tile(128, 4)


class Layer:
    def __init__(self, values: int, count: int, drafts: int) -> None:
        each, channels = drafts + 1, (2 * KEYS + values) * DIM
        tokens, places = count * each, WINDOW + each * bool(drafts)
        b, a = normal(2, tokens, values)
        self.step = normal(tokens, values, DIM), normal(tokens, channels), b, a
        self.parameters = gdn.Parameters(normal(channels, 4) / 2, normal(values).float() - 2, normal(values))
        states = normal(tokens + 1, values, DIM, DIM).float()
        self.cache = gdn.Cache(normal(tokens + 1, 3 + drafts, channels).mT, states)
        updates, keys = (normal(count + 1, heads, places, DIM).float() / 16 for heads in (values, KEYS))
        self.rings = gdn.Rings(updates, keys, -updates[..., 0].abs())

        numbers = torch.arange(tokens + 1, dtype=torch.int32, device="cuda")
        starts, accepted = (
            (numbers[::each].contiguous(), numbers[:count] % each + 1) if drafts else (None, None)
        )
        self.ordinary = gdn.Requests(numbers[1:].clone().view(count, each), starts, accepted)
        held = numbers[: count + 1] * 5 % (WINDOW - drafts // 2)
        cursors: gdn.Plain | gdn.Drafted = gdn.Plain((held == WINDOW - 1).to(torch.int8), held)
        if drafts:
            cursors = gdn.Drafted(torch.zeros_like(held), held, WINDOW, each)
        self.replayed = gdn.Replayed(numbers[1 : count + 1].clone(), cursors, starts, accepted)

    def with_states(self) -> None:
        gdn.gdn_decode(*self.step, self.parameters, self.cache, self.ordinary, early=True)

    def with_rings(self) -> None:
        gdn.gdn_replay(*self.step, self.parameters, self.cache, self.rings, self.replayed, early=True)

    def with_vllm(self) -> None:
        step_with_vllm(*self.step, self.parameters, self.cache, self.rings, self.replayed)


def compare(values: int, count: int, drafts: int, tunes: bool) -> None:
    layers = [Layer(values, count, drafts) for _ in range(max(2, LAYERS // count))]

    def report(name: str, run: Callable[[Layer], None]) -> None:
        taken = time_graph([functools.partial(run, layer) for layer in layers] * 2, replays=6).median
        print(f"{values} heads, {drafts} drafts, {count} requests: {name} {taken:.1f} us", flush=True)

    report("ours, ordinary cache", Layer.with_states)
    report("ours, ReplaySSM", Layer.with_rings)
    if drafts < 8:
        report("vLLM, ReplaySSM", Layer.with_vllm)
    for tile in TILES * tunes:
        with mock.patch.dict(replay.TILES, dict.fromkeys(replay.TILES, tile)):
            report(str(tuple(tile)), Layer.with_rings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in ("heads", "48"), ("drafts", "0,3,7"), ("requests", "1,8,32"):
        parser.add_argument(f"--{name}", type=lambda text: list(map(int, text.split(","))), default=default)
    parser.add_argument("--tune", action="store_true")
    chosen = parser.parse_args()
    print(describe_machine())
    for values, drafts, count in itertools.product(chosen.heads, chosen.drafts, chosen.requests):
        compare(values, count, drafts, chosen.tune)


if __name__ == "__main__":
    main()
