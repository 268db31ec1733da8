"""The GDN decode step against float64, and against the kernels of vLLM's that it stands in for."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
from gdn_cases import order_in, step

from radiance_hooks.testing import cpu_environment, private_environment
from radiance_kernels import gdn, gdn_decode, reference


def assert_agree(ours, theirs, limit):
    """Token by token and slot by slot. The history is only ever copied."""
    assert torch.equal(ours[5].history, theirs[5].history)
    for actual, expected in (ours[0], theirs[0]), (ours[5].states, theirs[5].states):
        actual, expected = actual.double().flatten(1), expected.double().flatten(1)
        assert ((actual - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


STEPS = [
    pytest.param([1], None, id="one"),
    pytest.param([1, 1, None, 1, None], None, id="padded"),
    pytest.param([4, 4, 4, 4, None], 4, id="drafts"),
    pytest.param([3, 1, 2, None, None], 3, id="fewer-drafts"),
    pytest.param([16, 9, None], 16, id="fifteen-drafts"),
]


@pytest.mark.parametrize(("lengths", "most"), STEPS)
@pytest.mark.parametrize(
    ("dtype", "state"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)],
    ids=["bf16", "fp16"],
)
def test_against_float64(device, lengths, most, dtype, state):
    ours = step(device, lengths, most, dtype=dtype, state=state)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours)
    for _ in range(2):  # the second reads what the first wrote
        gdn_decode(*ours)
        reference.gdn_decode(*theirs)
        assert_agree(ours, theirs, 0.003)
    idle = sorted(set(range(len(ours[5].states))) - set(ours[6].slots.flatten().tolist()) | {0})
    assert torch.equal(ours[5].states[idle], before[5].states[idle])
    assert not torch.equal(ours[5].states, before[5].states)
    assert torch.equal(ours[1], before[1])


def run_both(ours):
    """Returns the arguments as they were before. Rows of `out` that nobody writes keep a 7."""
    ours[0].fill_(7)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours)
    gdn_decode(*ours)
    reference.gdn_decode(*theirs)
    assert_agree(ours, theirs, 0.003)
    return before


@pytest.mark.parametrize(
    ("accepted", "counts_as"), [(4, 3), (5, 3), (2**31 - 1, 3), (0, 1), (-1, 1), (-(2**31), 1)]
)
def test_a_stale_accepted_count_stays_within_its_row(device, accepted, counts_as):
    stale, right = step(device, [3, 3], 3), step(device, [3, 3], 3)
    stale[6] = stale[6]._replace(slots=stale[6].slots.contiguous())  # the next request's row follows at once
    stale[6].accepted[:], right[6].accepted[:] = accepted, counts_as
    run_both(stale)
    gdn_decode(*right)
    assert_agree(stale, right, 0)


@pytest.mark.parametrize("slot", [0, -1, 8, 2**31 - 1])
@pytest.mark.parametrize("place", [0, 1, 2], ids=["first", "source", "target"])
def test_a_slot_outside_the_cache_is_padding(device, slot, place):
    ours = step(device, [3, 3], 3)
    assert len(ours[5].states) == 8 and ours[6].accepted[1] == 2
    ours[6].slots[1, place] = slot
    before = run_both(ours)
    assert bool(ours[0][3:].any()) == (place == 2)
    written = ours[6].slots.flatten()[: 5 if place == 2 else 3].tolist()
    changed = (ours[5].states != before[5].states).flatten(1).any(1).nonzero().flatten().tolist()
    assert changed == sorted(written)


@pytest.mark.parametrize(
    ("starts", "left_out"), [([0, 3, 4], [2]), ([0, 3, 99], [2]), ([-1, 2, 4], [0, 1]), ([0, 2, 0], [2, 3])]
)
def test_tokens_beyond_the_row_or_the_batch_are_left_out(device, starts, left_out):
    ours = step(device, [2, 2], 2)
    padded = ours[0].new_full((6, *ours[0].shape[1:]), 7)
    ours[0] = padded[1:5]
    ours[6].starts[:] = torch.tensor(starts)
    run_both(ours)
    assert (padded == 7).flatten(1).all(1).nonzero().flatten().tolist() == [0, *(t + 1 for t in left_out), 5]


@pytest.mark.parametrize("large", ["states", "inputs", "rate"])
@pytest.mark.parametrize(
    ("dtype", "state"),
    list(itertools.product([torch.float16, torch.bfloat16], [torch.float32, None])),
    ids=str,
)
def test_finite_values_give_finite_results(device, large, dtype, state):
    ours = step(device, [2, 1], 2, dtype=dtype, state=state or dtype)
    _, qkv, _, a, parameters, cache, _ = ours
    parameters.a_log.fill_(100 if large == "rate" else -8)
    if large == "rate":
        a.fill_(-1000)
    for tensor in {"states": [cache.states], "inputs": [qkv, cache.history]}.get(large, []):
        tensor.copy_(tensor.sign() * min(torch.finfo(tensor.dtype).max, 1e37))
    theirs = copy.deepcopy(ours)
    for run, arguments in (gdn_decode, ours), (reference.gdn_decode, theirs):
        run(*arguments)
        assert arguments[0].isfinite().all() and arguments[5].states.isfinite().all()
    assert_agree(ours, theirs, 0.003)


def test_nan_is_not_hidden_and_stays_in_its_request(device):
    ours = step(device, [1, 1], dtype=torch.float16, state=torch.float16)
    ours[5].states[[0, int(ours[6].slots[0])]] = float("nan")
    gdn_decode(*ours)
    assert ours[0][0].isnan().all() and ours[0][1].isfinite().all()


def test_against_vllms_kernels(device, run_script):
    environment = cpu_environment() if device == "cpu" else private_environment()
    assert run_script(Path(__file__).with_name("gdn_against_vllm.py"), environment=environment) == [None, 3]


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "most"), [([1] * 40 + [None], None), ([4] * 9 + [2, None], 4)])
def test_at_model_size_and_reading_early(device, lengths, most):
    ours = step(device, lengths, most, keys=16, values=48, dim=128)
    theirs = copy.deepcopy(ours)
    gdn_decode(*ours, early=True)
    reference.gdn_decode(*theirs)
    assert_agree(ours, theirs, 0.003)


def test_bad_arguments_are_named(device):
    good = step(device, [2, 2], 2)
    cache, requests = good[5:]
    for at, wrong, message in [
        (0, good[0][:1], "out has shape"),
        (1, good[1][:, 16:], "no whole heads"),
        (3, good[3][:, :2], "a has shape"),
        (4, good[4]._replace(a_log=good[4].a_log[1:]), "a_log must be"),
        (5, cache._replace(history=cache.history[:, :, :3]), "history must be"),
        (5, cache._replace(states=cache.states.mT), "a slot of states must be"),
        (6, requests._replace(accepted=None), "both needed"),
        (6, requests._replace(slots=requests.slots.repeat(1, 9)), "1 to 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            gdn_decode(*good[:at], wrong, *good[at + 1 :])


@pytest.fixture(scope="module")
def compiled(run_script):
    return run_script(__file__)


@pytest.mark.cross_compile
def test_it_compiles_for_each_card_and_once_for_any_batch(compiled):
    assert compiled["names"] == {card: ["prepare", "recur"] for card in ("sm_90", "sm_120", "gfx1201")}


@pytest.mark.cross_compile
def test_only_our_own_kernel_is_released_before_the_wait(compiled):
    assert compiled["order"] == {
        "prepare": "wait release read write",
        "recur": "wait release read write",
        "prepare, early": "release read wait read write",
        "recur, early": "read wait release read write",
    }


if __name__ == "__main__":
    from cross_compile import TARGETS, compile_instead_of_launching

    from radiance_kernels.common import launch

    names, order = {}, {}
    for target in TARGETS:
        binaries = compile_instead_of_launching(target)
        gdn.decode.target_of = launch.target_of
        gdn_decode(*step("cpu", [2], 2, dim=128), early=True)
        busy = step("cpu", [2] * 16, 2, dim=128)
        gdn_decode(*busy[:6], busy[6]._replace(slots=busy[6].slots.repeat(1, 8)[:, 1:3]), early=True)
        names[target] = sorted(binary.name for binary in set(binaries))
        if target == "sm_90":
            order = {f"{binary.name}, early": order_in(binary.asm["ptx"]) for binary in binaries}
            gdn_decode(*step("cpu", [1], dim=128, dtype=torch.float16, state=torch.float16))
            order |= {binary.name: order_in(binary.asm["ptx"]) for binary in binaries[-2:]}
    print(json.dumps({"names": names, "order": order}))
