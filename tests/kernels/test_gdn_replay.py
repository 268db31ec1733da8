"""The GDN step on ReplaySSM's cache: against float64, against the ordinary cache, and against vLLM's kernels."""

import copy
import json
import sys

import pytest
import torch
from gdn_cases import order_in, step

from radiance_hooks.testing import cpu_environment, private_environment
from radiance_hooks.testing.replayssm import step_with_vllm
from radiance_kernels import gdn, reference

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")


class Layer:
    """Requests that keep their slots from step to step. It moves the cursors as vLLM's runner does."""

    def __init__(self, device, lengths, most=None, window=8, **sizes):
        self.out, *self.inputs, self.parameters, self.cache, requests = step(device, lengths, most, **sizes)
        self.slots, self.starts, self.most, self.window = requests.slots[:, 0], requests.starts, most, window
        self.accepted = torch.ones_like(requests.accepted) if most else None
        (pages, values, dim, _), places = self.cache.states.shape, window + (most or 0)
        keys = (self.inputs[0].shape[1] // dim - values) // 2
        updates, keys = (
            self.cache.states.new_full((pages, n, places, dim), torch.nan) for n in (values, keys)
        )
        self.rings = gdn.Rings(updates, keys, torch.full((pages, values, places), torch.nan, device=device))
        self.trackers = torch.zeros(pages, 3, dtype=torch.int32, device=device)
        self.counts = self.starts.diff() if most else 1
        self.parameters.a_log.sub_(2)  # so that old tokens still count

    def cursors(self):
        if self.most:
            return gdn.Drafted(self.trackers[:, 0], self.trackers[:, 1], self.window, self.most)
        held = self.trackers[self.slots, 1]
        forced = (held == 2) & (self.slots % 2 == 1)  # as at the end of a cached block
        return gdn.Plain(((held == self.window - 1) | forced).to(torch.int8), held)

    def run(self, kernel, seed, **options):
        generator = torch.Generator(self.out.device).manual_seed(seed)
        for tensor in self.inputs:
            tensor.normal_(generator=generator)
        requests = gdn.Replayed(self.slots, self.cursors(), self.starts, self.accepted)
        kernel(self.out.fill_(7), *self.inputs, self.parameters, self.cache, self.rings, requests, **options)

    def commit(self, turn):
        oldest, held, _ = self.trackers[self.slots].T
        if not self.most:
            self.trackers[self.slots, 1] = (held + 1) * (1 - self.cursors().flushes)
            return
        self.accepted.copy_(
            (turn + torch.arange(len(held), device=held.device)) % self.counts.clamp(min=1) + 1
        )
        flushed = held + self.counts > self.window
        self.trackers[self.slots, 0] = (oldest + held * flushed) % self.rings.gates.shape[2]
        self.trackers[self.slots, 1] = held * ~flushed + self.accepted


def assert_close(actual, expected, limit):
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = (part.double().nan_to_num().flatten(1) for part in (actual, expected))
    errors = (actual - expected).norm(dim=1)
    assert (errors <= limit * expected.norm(dim=1)).all(), errors / expected.norm(dim=1)


def assert_like_the_twin(ours, turns, limit, **options):
    twin, first = copy.deepcopy(ours), ours.cache.states.clone()
    for turn in range(turns):
        for layer, kernel in (ours, gdn.gdn_replay), (twin, reference.gdn_replay):
            layer.run(kernel, turn, **options)
            layer.commit(turn)
        assert_close(ours.out, twin.out, 0.003)
        assert torch.equal(ours.cache.history, twin.cache.history)
        for pair in zip((ours.cache.states, *ours.rings), (twin.cache.states, *twin.rings), strict=True):
            assert_close(*pair, limit)
    flushed = (ours.cache.states != first).flatten(1).any(1).nonzero().flatten().tolist()
    assert flushed == sorted(set(ours.slots.tolist()) - {0})


STEPS = [
    pytest.param([1, None, 1, 1], None, 4, id="plain"),
    pytest.param([4, 4, 2, None], 4, 8, id="three-drafts"),
    pytest.param([3, 1], 3, 5, id="odd-sizes"),
    pytest.param([8, 7], 8, 16, id="seven-drafts"),
    pytest.param([16, 11, None], 16, 16, id="fifteen-drafts"),
]


@pytest.mark.parametrize(("lengths", "most", "window"), STEPS)
def test_against_float64_across_flushes(device, lengths, most, window):
    assert_like_the_twin(Layer(device, lengths, most, window, values=6), 7, 5e-4)


def test_a_narrow_step_goes_on_from_all_that_a_wide_one_accepted(device):
    narrow = Layer(device, [4, 3], 16, 16, keys=1, values=1)
    narrow.accepted.copy_(torch.tensor([16, 9]))
    wide, cursors = copy.deepcopy(narrow), narrow.cursors()
    narrow.cursors = lambda: cursors._replace(tokens=4, earlier_tokens=16)
    narrow.run(gdn.gdn_replay, 0)
    wide.run(reference.gdn_replay, 0)
    assert_close(narrow.out, wide.out, 0.003)
    assert torch.equal(narrow.cache.history, wide.cache.history)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 0.003), (torch.bfloat16, 0.015)], ids=str)
def test_states_of_16_bits(device, dtype, limit):
    ours = Layer(device, [4, 3], 4, 4, keys=1, values=1, dtype=dtype, state=dtype)
    twin = copy.deepcopy(ours)
    for turn in range(4):
        for layer, kernel in (ours, gdn.gdn_replay), (twin, reference.gdn_replay):
            layer.run(kernel, turn)
            layer.commit(turn)
        assert_close(ours.out, twin.out, limit)
        assert_close(ours.cache.states, twin.cache.states, limit)


@pytest.mark.parametrize(("lengths", "most", "window"), STEPS[:2])
def test_the_ordinary_cache_gives_the_same_for_every_count_of_accepted_drafts(device, lengths, most, window):
    ours = Layer(device, lengths, most, window)
    out, *_, cache, requests = step(device, lengths, most)
    for turn in range(9):
        ours.run(gdn.gdn_replay, turn)
        requests = requests._replace(accepted=ours.accepted)
        reference.gdn_decode(out, *ours.inputs, ours.parameters, cache, requests)
        assert_close(ours.out, out, 0.003)
        ours.commit(turn)


def test_keys_that_repeat_do_not_upset_the_solution(device):
    ours = Layer(device, [16], 16, 16)
    twin = copy.deepcopy(ours)
    for layer, kernel in (ours, gdn.gdn_replay), (twin, reference.gdn_replay):
        qkv, b, a = layer.inputs
        requests = gdn.Replayed(layer.slots, layer.cursors(), layer.starts, layer.accepted)
        steady = qkv[:1].repeat(16, 1), b.fill_(9), a.fill_(-9)
        kernel(layer.out, *steady, layer.parameters, layer.cache, layer.rings, requests)
    assert_close(ours.out, twin.out, 0.003)


@pytest.mark.parametrize("stale", [-1, 99, 2**31 - 1])
def test_stale_cursors_stay_within_their_slot(device, stale):
    ours = Layer(device, [4, 4], 4)
    ours.trackers[ours.slots[0]], ours.slots[1] = stale, stale
    before = copy.deepcopy(ours)
    ours.run(gdn.gdn_replay, 0)
    others = torch.arange(len(ours.trackers), device=device) != ours.slots[0]
    for pair in zip((*ours.cache, *ours.rings), (*before.cache, *before.rings), strict=True):
        assert_close(*(part[others] for part in pair), 0)
    assert not ours.out[4:].any()


def test_bad_arguments_are_named(device):
    for change, message in [
        ({"starts": None}, "starts is needed"),
        ({"window": 9}, "do not fit a ring"),
        ({"accepted": torch.ones(3, device=device)}, "accepted must be"),
    ]:
        ours = Layer(device, [4, 4], 4)
        vars(ours).update(change)
        with pytest.raises(ValueError, match=message):
            ours.run(gdn.gdn_replay, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "most"), [([1] * 9, None), ([8], 8), ([4] * 5, 4), ([16, 9, None], 16)])
def test_at_model_size_and_reading_early(device, lengths, most):
    assert_like_the_twin(Layer(device, lengths, most, 16, keys=16, values=48, dim=128), 17, 5e-4, early=True)


def test_vllms_kernels_can_take_any_of_the_steps(device, run_script):
    environment = cpu_environment() if device == "cpu" else private_environment()
    assert run_script(__file__, "vllm", environment=environment) == [None, 4]


@pytest.mark.cross_compile
def test_it_compiles_for_each_card_and_waits_before_it_reads_the_step(run_script):
    found = run_script(__file__, "compile")
    names = ["prepare", "relate", "replay", "replay_one"]
    assert found.pop("names") == dict.fromkeys(("sm_90", "sm_120", "gfx1201"), names)
    assert found["relate"] == "release read wait read write"
    assert found["replay_one"] == "read wait release read write"
    assert found["replay"] == "read write"  # the flush, which touches only the cache


def take_turns_with_vllm():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        from radiance_hooks.testing import interpreter

        interpreter.install()
    for lengths, most in ([1, 1], None), ([4, 3], 4):
        both = Layer(device, lengths, most, 4, dim=32)
        twin = copy.deepcopy(both)
        for turn in range(7):
            for layer, kernel in (
                (both, gdn.gdn_replay if turn % 3 else step_with_vllm),
                (twin, reference.gdn_replay),
            ):
                layer.run(kernel, turn)
                layer.commit(turn)
            assert_close(both.out, twin.out, 0.02)  # vLLM rounds each product of the convolution to 16 bits
        yield most


def compile_all():
    from cross_compile import TARGETS, compile_instead_of_launching

    found = {"names": {}}
    for target in TARGETS:
        binaries = compile_instead_of_launching(target)
        for most in None, 16:
            Layer("cpu", [most or 1], most, 16, dim=128).run(gdn.gdn_replay, 0, early=True)
        found["names"][target] = sorted(binary.name for binary in set(binaries))
        if target == "sm_90":
            found |= {binary.name: order_in(binary.asm["ptx"]) for binary in binaries}
    return found


if __name__ == "__main__":
    print(json.dumps(list(take_turns_with_vllm()) if sys.argv[1] == "vllm" else compile_all()))
