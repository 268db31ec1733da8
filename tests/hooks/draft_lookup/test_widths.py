"""The scheduler's choice of the requests whose further drafts a step verifies."""

from types import SimpleNamespace

import pytest

from radiance_hooks.hooks.draft_lookup import widths
from radiance_hooks.hooks.draft_lookup.sizes import Sizes

DRAFTED, VERIFIED = 3, 15


class Request:
    """A step accepts at most `right` drafts of it."""

    def __init__(self, copies=True, right=VERIFIED, seed=None, temperature=1):
        self.request_id, self.right = str(id(self)), right
        self.sampling_params = SimpleNamespace(seed=seed, temperature=temperature)
        self.text = [at % 50 if copies else at for at in range(20_000)]
        self.all_token_ids, self.widths = self.text[:100], []


@pytest.fixture
def decode(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(widths, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(widths.radiance_hooks, "fired", lambda *hook, **site: None)
    chooser = widths.Widths(Sizes(DRAFTED, VERIFIED), most_requests=2)

    def run(*running, steps=40, wide_cost=1.1):
        for _ in range(steps):
            for request in running:
                request.spec_token_ids = [0] * VERIFIED
            chooser.trim(running)
            drafts, sampled = {each.request_id: each.spec_token_ids for each in running}, []
            for request in running:
                request.widths.append(len(request.spec_token_ids))
                count = 1 + min(request.right, request.widths[-1])
                sampled.append(request.text[len(request.all_token_ids) :][:count])
                request.all_token_ids += sampled[-1]
            clock.now += wide_cost if VERIFIED in map(len, drafts.values()) else 1
            tokens = sum(len(each) + 1 for each in drafts.values())
            chooser.note(
                running,
                SimpleNamespace(scheduled_spec_decode_tokens=drafts, total_num_scheduled_tokens=tokens),
                SimpleNamespace(req_ids=list(drafts), sampled_token_ids=sampled),
            )

    return run


def test_only_the_request_that_copies_gets_wide_steps_and_only_while_it_does(decode):
    copying, fresh = Request(), Request(copies=False)
    decode(copying, fresh)
    assert set(copying.widths[5:]) == {VERIFIED} and set(fresh.widths) == {DRAFTED}
    copying.text = fresh.text
    decode(copying, fresh)
    assert set(copying.widths[41:]) == {DRAFTED}


def test_a_rejected_draft_does_not_end_the_wide_steps(decode):
    decode(request := Request(right=VERIFIED - 1))
    assert set(request.widths[5:]) == {VERIFIED}


def test_a_step_that_gives_no_token_is_not_widened(decode):
    decode(request := Request(right=-1))
    assert set(request.widths) == {DRAFTED}


def test_a_width_that_costs_more_than_it_brings_is_only_timed(decode):
    decode(request := Request(), wide_cost=5)
    assert request.widths.count(VERIFIED) == 3


def test_a_request_whose_copies_fail_is_seldom_widened(decode):
    decode(request := Request(right=DRAFTED), steps=200, wide_cost=1.5)
    assert 0 < request.widths.count(VERIFIED) < 20


def test_a_busy_server_stays_narrow(decode):
    decode(*(running := [Request() for _ in range(3)]))
    assert {width for request in running for width in request.widths} == {DRAFTED}


def test_timings_never_decide_what_a_seeded_request_draws(decode):
    seeded, greedy = Request(seed=1), Request(seed=1, temperature=0)
    decode(seeded, greedy)
    assert set(seeded.widths) == {DRAFTED} and VERIFIED in greedy.widths
