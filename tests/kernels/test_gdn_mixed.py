"""The GDN step of mixed requests against float64. On a card, FlashInfer's kernel takes the last prefills."""

import numpy as np
import pytest
import torch

from radiance_kernels import reference
from radiance_kernels.gdn import Batch, Cache, Parameters, Schedule, Slots, gdn_mixed

SLOT_COUNT = 80


class Layer:
    """A layer with a cache, and a copy of that cache for the twin."""

    def __init__(self, device, slots=1, tokens=256):
        torch.manual_seed(0)
        self.chunked, self.keys, self.values, self.dim = None, 1, 2, 16
        if device == "cuda":
            from flashinfer.gdn_prefill import chunk_gated_delta_rule

            self.chunked, self.keys, self.values, self.dim = chunk_gated_delta_rule, 16, 32, 128
        self.device, self.channels = device, (2 * self.keys + self.values) * self.dim
        self.parameters = Parameters(
            self.draw(self.channels, 4) / 2, self.draw(self.values).float() / 4 - 3, self.draw(self.values)
        )
        pages = (
            torch.randn(SLOT_COUNT, self.values + 1, self.dim, self.dim, device=device) / 8
        )  # vLLM pads them
        self.cache = Cache(self.draw(SLOT_COUNT, 2 + slots, self.channels).mT, pages[:, 1:])
        self.twin = Cache(*(part.clone() for part in self.cache))
        self.tables = Slots(Schedule(tokens, 20, slots, device == "cuda", torch.device(device)))
        self.inputs = [self.draw(tokens, size) for size in (self.channels, self.values, self.values)]
        self.out = self.draw(tokens, self.values, self.dim)

    def draw(self, *shape):
        return torch.randn(shape, device=self.device).bfloat16()

    def launch(self):
        gdn_mixed(self.out, *self.inputs, self.parameters, self.cache, self.tables, self.chunked)

    def step(self, *requests, launch=None):
        """A request is its length and its slots, and may name `fresh`, `accepted` and a `checkpoint` with its slot."""
        lengths, slots, options = zip(*((*request, {})[:3] for request in requests), strict=True)
        checkpoints = [each.get("checkpoint", (0, 0)) for each in options]
        columns = [each.get("fresh", False) for each in options], ["accepted" in each for each in options]
        batch, total = Batch(*map(np.array, (lengths, *columns, [at for at, _ in checkpoints]))), sum(lengths)
        lists = slots, [each.get("accepted", 3) for each in options], [slot for _, slot in checkpoints]
        indices = [torch.tensor(part, dtype=torch.int32, device=self.device) for part in lists]
        for tensor in self.inputs:
            tensor.normal_()[total:] = torch.nan
        self.out.fill_(torch.nan)
        before, expected = self.twin.states.clone(), torch.empty_like(self.out)
        self.tables.schedule.write(batch, indices[1])
        self.tables.write(indices[0], indices[2])
        (launch or self.launch)()
        reference.gdn_mixed(expected, *self.inputs, self.parameters, self.twin, batch, *indices)
        for actual, wanted in (self.out[:total], expected[:total]), (self.cache.states, self.twin.states):
            error = (actual.double() - wanted).flatten(1).norm(dim=1) / wanted.double().flatten(1).norm(dim=1)
            assert (error < 0.015).all(), error
        assert torch.equal(self.cache.history, self.twin.history)
        untouched = (before == self.twin.states).flatten(1).all(1)
        assert untouched[0] and torch.equal(self.cache.states[untouched], before[untouched])
        self.twin.states.copy_(self.cache.states)


FRESH = {"fresh": True}


def test_decodes_beside_prefills_with_a_checkpoint(device):
    layer = Layer(device, tokens=96)
    layer.step((1, [4]), (1, [9], FRESH), (2, [2]), (3, [7], FRESH), (66, [5], {"checkpoint": (64, 11)}))
    layer.step((1, [5]), (1, [7]), (4, [11]))


def test_a_fresh_request_ignores_what_its_slot_held(device):
    layer = Layer(device, tokens=16)
    for cache in layer.cache, layer.twin:
        cache.history[3:5, :, :3], cache.states[3:5] = torch.nan, torch.nan
    layer.step((1, [3], FRESH), (2, [4], FRESH))


def test_drafts_in_any_order_with_prefills(device):
    layer = Layer(device, slots=3, tokens=32)
    drafts = (3, [1, 2, 3], {"accepted": 2}), (2, [4, 5, 6], {"accepted": 3})
    layer.step(*drafts, (3, [7, 8, 9], FRESH), (1, [10, 11, 12], {"accepted": 1}), (5, [13, 14, 15]))
    layer.step(
        (3, [1, 2, 3], {"accepted": 3}), (3, [4, 5, 6], {"accepted": 9}), (3, [7, 8, 9], {"accepted": 1})
    )


def test_the_null_slot_is_never_written(device):
    Layer(device, tokens=16).step((1, [0]), (1, [2]), (5, [0]))


def test_more_requests_than_run_at_once(device):
    Layer(device, tokens=48).step(*((1 + at // 7, [1 + at]) for at in range(19)))


def test_a_step_beyond_the_schedule_is_refused(device):
    with pytest.raises(ValueError, match="exceeds 20 requests, 16 tokens"):
        Layer(device, tokens=16).step((17, [1]))


@pytest.mark.gpu
def test_one_graph_serves_any_requests(device):
    layer, dice = Layer(device, tokens=1024), np.random.default_rng(0)
    layer.step((1024, [1], {"checkpoint": (512, 2)}))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.launch()
    for count, longest in (1, 1024), (3, 330), (12, 85), (12, 85), (20, 3), (20, 1):
        slots = (1 + dice.permutation(SLOT_COUNT - 1)).tolist()
        requests = []
        for length in sorted(dice.integers(longest // 2 + 1, longest + 1, count).tolist()):
            options = {"fresh": dice.random() < 0.5}
            options |= {"checkpoint": ((length - 1) // 64 * 64, slots.pop())} if length > 64 else {}
            requests.append((length, [slots.pop()], options))
        layer.step(*requests, launch=graph.replay)
