"""The counting kernel against its twin and against a count in plain Python."""

import json
from collections import Counter

import pytest
import torch

from radiance_kernels.moe.expert_count import count_experts, count_experts_reference

EXPERTS = 24


def counters(layers, device):
    shapes = {"counts": (layers, EXPERTS), "sums": (layers, EXPERTS), "tokens": (layers,)}
    return [
        torch.zeros(shape, dtype=torch.float64 if name == "sums" else torch.int64, device=device)
        for name, shape in shapes.items()
    ]


def live(tokens, device):
    return torch.tensor([tokens], dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("rows", "real", "first", "id_type", "weight_type"),
    [
        (1, 1, 0, torch.int32, torch.float32),
        (100, 93, 0, torch.int64, torch.bfloat16),
        (100, 130, 100, torch.uint32, torch.float16),
        (8, 0, 0, torch.int32, torch.float32),
        (8, 5, 8, torch.int32, torch.float32),
        (8, 500, 0, torch.int32, torch.float32),
        (0, 4, 0, torch.int32, torch.float32),
    ],
)
def test_real_rows_and_real_experts_are_counted(device, rows, real, first, id_type, weight_type):
    ids = torch.randint(-1, EXPERTS + 2, (3, rows, 6), device=device)  # padding's -1, and shared experts
    weights = torch.rand(3, rows, 12, device=device).to(weight_type)[:, :, ::2]
    ours, twin = counters(3, device), counters(3, device)
    for _ in range(2):
        count_experts(*ours, ids.to(id_type), weights, live(real, device), first)
        count_experts_reference(*twin, ids, weights, live(real, device), first)
    torch.testing.assert_close(ours, twin, rtol=1e-12, atol=0)
    kept = ids[:, : max(real - first, 0)]
    by_hand = [Counter(layer.flatten().tolist()) for layer in kept]
    assert ours[0].tolist() == [[2 * layer[expert] for expert in range(EXPERTS)] for layer in by_hand]
    assert ours[2].tolist() == [2 * kept.shape[1]] * 3


def test_sums_survive_nan_and_long_runs(device):
    counts, sums, tokens = counters(1, device)
    counts += 2**40
    sums += 2.0**40
    weights = torch.tensor([[[float("nan"), float("inf"), 0.25]]], device=device)
    count_experts(counts, sums, tokens, torch.arange(3, device=device)[None, None], weights, live(1, device))
    assert (counts[0, :4] - 2**40).tolist() == [1, 1, 1, 0]
    assert (sums[0, :4] - 2.0**40).tolist() == [0, 0, 0.25, 0]


def test_wrong_counters_are_named(device):
    counts, sums, tokens = counters(2, device)
    ids, weights = torch.zeros(2, 1, 1, dtype=torch.int32, device=device), torch.ones(2, 1, 1, device=device)
    with pytest.raises(ValueError, match=r"sums must be contiguous torch\.float64"):
        count_experts(counts, sums.float(), tokens, ids, weights, live(1, device))
    with pytest.raises(ValueError, match="weights must be floats"):
        count_experts(counts, sums, tokens, ids, weights[:1], live(1, device))


@pytest.mark.gpu
def test_a_replayed_graph_follows_the_live_count(device):
    ours, twin, real = counters(4, device), counters(4, device), live(0, device)
    ids, weights = torch.zeros(4, 4096, 8, dtype=torch.int32, device=device), torch.rand(4, 4096, 8).cuda()
    count_experts(*ours, ids, weights, real)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count_experts(*ours, ids, weights, real)
    for tokens in (4096, 1, 0, 777):
        ids.random_(EXPERTS)
        real.fill_(tokens)
        graph.replay()
        count_experts_reference(*twin, ids, weights, real)
    torch.testing.assert_close(ours, twin, rtol=1e-12, atol=0)


@pytest.mark.cross_compile
def test_one_binary_per_card_serves_every_batch(run_script):
    """In a child process, this file run as a script, because the interpreter must be off."""
    assert run_script(__file__) == {"sm_90": 1, "sm_120": 1, "gfx1201": 1}


if __name__ == "__main__":
    from cross_compile import TARGETS, compile_instead_of_launching

    variants = {}
    for target in TARGETS:
        binaries = compile_instead_of_launching(target)
        for rows, first in ((1, 0), (16, 1), (300, 16)):
            routes = (
                torch.zeros(1, rows + first, 3, dtype=t)[:, first:] for t in (torch.int32, torch.float32)
            )
            count_experts(*counters(1, "cpu"), *routes, live(1, "cpu"), first)
        variants[target] = len({binary.hash for binary in binaries if binary.kernel})
    print(json.dumps(variants))
