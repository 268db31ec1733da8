"""`DraftHead` against the full head, alone and with threads as ranks."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead, Shard
from radiance_hooks.hooks.draft_head.quantised import QuantisedHead
from radiance_kernels import reference

VOCABULARY, PADDED, WIDTH = 300, 384, 128
LOW_IDS = list(range(3, 140, 3))  # all of them are in the first rank's shard
# Random logits have no clear winner, so an exact comparison takes 4 bits. test_quality.py has real ones.
MODES = {
    "coarse": (None, Coarse(4, 16)),
    "list": (LOW_IDS, None),
    "list+coarse": (LOW_IDS, Coarse(4, 8)),
    "one id": ([299], None),
    "one id, coarse": ([299], Coarse(2, 8)),
}


class Ranks:
    """Runs a function once for each rank. Only one thread runs at a time: the interpreter has global state."""

    def __init__(self, weight, count):
        self.count, self._offers = count, [None] * count
        self._turn, self._barrier = threading.Lock(), threading.Barrier(count, timeout=60)
        self.shards = [self._shard(rank, part) for rank, part in enumerate(weight.chunk(count))]

    def run(self, function, items):
        def in_turn(item):
            with self._turn:
                return function(item)

        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(in_turn, items))

    def _shard(self, rank, part):
        def exchange(tensor):
            self._offers[rank] = tensor
            self._turn.release()
            try:
                self._barrier.wait()
                offers = list(self._offers)
                self._barrier.wait()
            finally:
                self._turn.acquire()
            return offers

        start = rank * len(part)
        collectives = (lambda t: sum(exchange(t))), (lambda t: torch.cat(exchange(t), dim=-1))
        count = min(len(part), VOCABULARY - start)
        return Shard(SimpleNamespace(weight=part), start, count, rank, self.count, *collectives)


def whole_numbers(rows, device):
    """Their sums are exact in any order, so logits can be compared bit for bit."""
    return torch.randn(rows, WIDTH, device=device).mul(3).round().bfloat16()


def full_logits(hidden, weight, listed):
    logits = (hidden.float() @ weight[:VOCABULARY].float().T).bfloat16()
    allowed = torch.tensor([listed is None or token in listed for token in range(VOCABULARY)])
    return logits.masked_fill(~allowed.to(logits.device), -torch.inf)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_the_draft_is_the_full_heads_argmax_over_the_list(device, mode, count):
    torch.manual_seed(0)
    (listed, coarse), hidden, weight = MODES[mode], whole_numbers(2, device), whole_numbers(PADDED, device)
    weight[VOCABULARY:] = hidden[0]  # padding that would win
    before, ranks = weight.clone(), Ranks(weight, count)
    heads = ranks.run(lambda shard: DraftHead(shard, VOCABULARY, listed, coarse), ranks.shards)
    expected = full_logits(hidden, weight, listed)
    for tokens in ranks.run(lambda head: head.top_tokens(hidden), heads):
        assert torch.equal(tokens, expected.argmax(1))
    assert torch.equal(weight, before)
    if listed:
        assert abs(heads[0].row_count - heads[-1].row_count) <= 1

    weight[:VOCABULARY] = whole_numbers(VOCABULARY, device)
    ranks.run(DraftHead.refresh, heads)
    expected = full_logits(hidden, weight, listed)
    for logits in ranks.run(lambda head: head.logits(hidden, torch.bfloat16), heads):
        assert torch.equal(logits.argmax(1), expected.argmax(1))
        assert torch.equal(
            logits, expected.masked_fill(logits.isneginf(), -torch.inf) if coarse else expected
        )


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("mode", ["coarse", "list", "list+coarse"])
def test_a_quantised_head_is_read_through_its_kernel(device, mode, count):
    """Listed rows are copied as they are. A copy of all rows is in int8, which rounds a little."""
    torch.manual_seed(0)
    (listed, coarse), hidden, weight = MODES[mode], whole_numbers(2, device), whole_numbers(PADDED, device)
    weight[VOCABULARY:], weight[7] = hidden[0], 0

    def quantised(shard):
        part = shard.module.weight
        head = QuantisedHead(
            lambda x: (x.float() @ part.float().T).to(x.dtype), part.shape, part.dtype, part.device
        )
        return DraftHead(dataclasses.replace(shard, module=head), VOCABULARY, listed, coarse)

    ranks = Ranks(weight, count)
    heads = ranks.run(quantised, ranks.shards)
    assert {head.table.dtype for head in heads} == {torch.bfloat16 if listed else torch.int8}
    for _ in "as loaded", "after a reload":
        expected = full_logits(hidden, weight, listed)
        for logits in ranks.run(lambda head: head.logits(hidden, torch.bfloat16), heads):
            assert torch.equal(logits.argmax(1), expected.argmax(1))
            errors = (logits - expected)[~logits.isneginf()].abs()
            assert errors.max() <= (0 if listed else 0.01 * expected.max())
        if coarse:
            assert ranks.run(lambda head: head.kept_share(hidden).tolist(), heads) == [[1, 1]] * count
        weight[:VOCABULARY] = 4 * whole_numbers(VOCABULARY, device)
        ranks.run(DraftHead.refresh, heads)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("listed", [None, LOW_IDS])
def test_the_head_knows_when_it_has_lost_the_top_token(device, listed, count):
    """Only the last rank's copy is spoilt, so only the top tokens that it holds are lost."""
    torch.manual_seed(0)
    weight = whole_numbers(PADDED, device)
    winners = [3, 6] if listed else [3, 290]  # with two ranks, one on each
    hidden = torch.cat([weight[winners], torch.full_like(weight[:1], torch.nan)])
    weight[VOCABULARY:] = 2 * hidden[0]  # padding that would win
    ranks = Ranks(weight, count)
    heads = ranks.run(lambda shard: DraftHead(shard, VOCABULARY, listed, Coarse(2, 8)), ranks.shards)

    def verdicts():
        return ranks.run(lambda head: head.kept_share(hidden).nan_to_num(-1).tolist(), heads)

    assert verdicts() == [[1, 1, -1]] * count
    heads[-1].coarse.scales.neg_(), heads[-1].leading.neg_()
    assert verdicts() == [[count - 1, 0, -1]] * count


def outliers(kind):
    """A head and hidden states with the outliers that real models have, each kind by itself."""
    weight, hidden = 0.05 * torch.randn(8192, 256), torch.randn(300, 256)
    turn = torch.linalg.qr(torch.randn(256, 256)).Q
    if kind.startswith("large states, small columns"):  # GPT-2
        hidden[:, [9, 70, 200]] += 100
        weight[:, [9, 70, 200]] /= 100
    elif kind == "large states, ordinary columns":
        hidden[:, [9, 70, 200]] += 30
    else:  # Pythia: many rows lie far out in a direction that every state opposes
        weight[:, 0] = 3 * (torch.arange(len(weight)) >= 7000)
        hidden[:, 0] -= 50
    if kind.endswith("rotated"):
        weight, hidden = weight @ turn, hidden @ turn
    return weight, hidden


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "kind",
    [
        "large states, small columns",
        "large states, small columns, rotated",
        "large states, ordinary columns",
        "rows far out",
        "rows far out, rotated",
    ],
)
def test_outliers_do_not_hide_the_top_token(monkeypatch, kind, dtype):
    torch.manual_seed(0)
    monkeypatch.setattr("radiance_hooks.hooks.draft_head.head.kernels", reference)
    weight, hidden = (tensor.to(dtype) for tensor in outliers(kind))
    shard = Shard(SimpleNamespace(weight=weight), 0, len(weight))
    logits = DraftHead(shard, len(weight), None, Coarse(2, 256)).logits(hidden, torch.float32)
    best = (hidden.float() @ weight.float().T).argmax(1, keepdim=True)
    assert logits.gather(1, best).isfinite().float().mean() >= 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["coarse", "list", "list+coarse"])
def test_a_captured_graph_follows_a_refresh(mode):
    torch.manual_seed(0)
    (listed, coarse), hidden, weight = MODES[mode], whole_numbers(2, "cuda"), whole_numbers(PADDED, "cuda")
    head = DraftHead(Shard(SimpleNamespace(weight=weight), 0, VOCABULARY), VOCABULARY, listed, coarse)
    head.top_tokens(hidden), head.logits(hidden, torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a wait for the device would fail the capture
        tokens, logits = head.top_tokens(hidden), head.logits(hidden, torch.float32)
    weight.copy_(whole_numbers(PADDED, "cuda"))
    hidden.copy_(weight[[6, 90]])
    head.refresh()
    graph.replay()
    assert tokens.tolist() == logits.argmax(1).tolist() == [6, 90]
