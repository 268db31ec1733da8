"""When a server's check of its own drafts samples, counts and warns. test_serving.py runs it in a real server."""

from types import SimpleNamespace

import pytest
import torch

from radiance_hooks.hooks.draft_head import seams
from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead, Shard
from radiance_hooks.hooks.draft_head.self_check import SelfCheck


@pytest.fixture
def head(device, radiance):
    radiance.install()
    torch.manual_seed(0)
    weight = torch.randn(256, 128, device=device).bfloat16()
    return DraftHead(Shard(SimpleNamespace(weight=weight), 0, 256), 256, None, Coarse(2, 4))


def spoil(head):
    head.coarse.scales.neg_(), head.leading.neg_()


def watched(head, propose, every):
    """Returns a function that takes so many steps. Like vLLM's, each ends by waiting for the device."""
    speculator = SimpleNamespace(radiance_check=SelfCheck(head, every, least=0.9, window=4))
    worker = SimpleNamespace(model_runner=SimpleNamespace(speculator=speculator))
    return lambda steps: [seams.check_drafts(propose, worker, (), {}).item() for _ in range(steps)]


def test_it_warns_once_when_the_share_drops(head, radiance):
    take = watched(head, lambda: head.top_tokens(head.table[9:10]), every=2)
    assert take(12) == [9] * 12
    [first] = radiance.events("hook.fired", site="self_check")
    assert (first["kept"], first["lost"]) == (4, 0) and not radiance.events("draft.top_token_lost")
    spoil(head)
    assert 9 not in take(14)
    [warning] = radiance.events("draft.top_token_lost")
    assert (warning["level"], warning["share"], warning["drafts"]) == ("warning", 0, 4)


def test_drafts_by_the_full_head_do_not_count(head, radiance):
    head.top_tokens(head.table[9:10])
    spoil(head)
    watched(head, lambda: torch.tensor(9), every=1)(20)
    assert radiance.events("hook.fired", site="self_check", lost=1)  # the one state that the head did see
    assert not radiance.events("draft.top_token_lost")


@pytest.mark.gpu
def test_it_sees_a_graphs_drafts_and_never_waits_for_the_device(head, radiance):
    hidden, graph = head.table[9:10].clone(), torch.cuda.CUDAGraph()
    head.warm_up(8)
    head.top_tokens(hidden)
    with torch.cuda.graph(graph):
        head.top_tokens(hidden)
    spoil(head)
    check = SelfCheck(head, every=1, least=0.9, window=16)
    for _ in range(17):
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            check.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert radiance.events("draft.top_token_lost", share=0, drafts=16)
