"""Drafts copied from a request's own tokens."""

import random

import pytest
import torch

from radiance_kernels.draft.lookup import Contexts, Lookup

DRAFTED, WIDTH, WINDOW, VOCABULARY = 3, 15, 100, 10_000
TEXT = list(range(1000, 1400))


class Requests:
    """The first is in the last slot. Behind each one's tokens lie those of an earlier request."""

    def __init__(self, device, *texts, width=WIDTH):
        tokens = torch.tensor(TEXT, dtype=torch.int32, device=device).repeat(len(texts) + 1, 200)
        self.contexts = Contexts(tokens, *tokens.new_zeros(2, len(tokens)))
        self.slots = torch.arange(len(texts), 0, -1, device=device)
        self.lookup = Lookup(self.contexts, DRAFTED, width, WINDOW, VOCABULARY)
        for slot, text in zip(self.slots, texts, strict=True):
            self.admit(text, slot)

    def admit(self, text, slot=1):
        self.contexts.tokens[slot, : len(text)] = torch.tensor(text)
        self.contexts.length[slot], self.contexts.prefilled[slot] = len(text), len(text) - 1

    def step(self, drafts, sampled=(), rejected=0):
        end = int(self.contexts.length[1])
        self.contexts.tokens[1, end : end + len(sampled)] = torch.tensor(sampled)
        self.contexts.length[1] += len(sampled)
        outcome = (torch.full_like(self.slots, count).int() for count in (len(sampled), rejected))
        drafts = self.slots.new_tensor([drafts] * len(self.slots))
        return self.lookup(self.contexts, self.slots, drafts, *outcome).tolist()


def by_brute_force(text, drafts):
    def matched(end):
        return next(n for n in range(33) if n == 32 or n > end or text[end - n] != text[-1 - n])

    length, end = max(((matched(end), end) for end in range(len(text) - 1)), default=(0, 0))
    copied = (text[end + 1 :] * WIDTH)[:WIDTH] if length else [0] * WIDTH
    return copied if length >= 8 and len(text) - end - 1 > WINDOW else drafts + copied[DRAFTED:]


def test_the_longest_match_wins_and_among_equals_the_latest(device):
    dice = random.Random(0)
    texts = [
        dice.choices(range(words), k=size) for words, size in ((2, 70_000), (3, 2049), (50, 2048), (2, 90))
    ]
    texts += (
        [5],
        [5, 5],
        [4, 5, 6],
        [1, 2, 3] * 30,
        TEXT + TEXT[:7],
        TEXT + TEXT[:8],
        [*TEXT, 1, *TEXT[:40], 2, *TEXT[:40]],
    )
    assert Requests(device, *texts).step([7, 8, 9]) == [by_brute_force(text, [7, 8, 9]) for text in texts]


def test_an_id_outside_the_vocabulary_is_not_drafted(device):
    [found] = Requests(device, [*TEXT[:10], VOCABULARY, -1, *TEXT[12:], *TEXT[:9]]).step([7, 8, 9])
    assert found[:4] == [TEXT[9], 0, 0, TEXT[12]]


def test_a_near_copy_must_earn_its_place_and_a_new_request_inherits_nothing(device):
    text = TEXT[:50] + TEXT[:10]
    requests = Requests(device, text)
    assert requests.step([7, 8, 9])[0][0] == 7
    assert requests.step([7, 8, 9], TEXT[10:11])[0][0] == 7
    assert requests.step([7, 8, 9], TEXT[11:12]) == [TEXT[12:27]]
    requests.admit(text)
    assert requests.step([7, 8, 9])[0][0] == 7


def test_a_far_copy_that_the_drafter_beats_loses_its_place(device):
    requests = Requests(device, [*TEXT[:20], 5, *TEXT[20:], *TEXT[:20]])
    assert requests.step([TEXT[20], 8, 9])[0][0] == 5
    assert requests.step([7, 8, 9], TEXT[20:40]) == [[7, 8, 9, *TEXT[43:55]]]


@pytest.mark.parametrize(("seen", "counts"), [(400, [15, 5]), (50, [12, 2])], ids=["replaced", "continued"])
def test_only_copies_are_counted(device, seen, counts):
    requests = Requests(device, TEXT[:seen] + TEXT[:10])
    requests.step(TEXT[10:13])
    requests.step([7, 8, 9], [*TEXT[10:15], 1], rejected=10)
    assert requests.lookup.counts.tolist() == counts


def test_a_copy_is_certain_in_the_drafters_logits_until_it_runs_again(device):
    requests = Requests(device, TEXT + TEXT[:10], TEXT, width=DRAFTED)
    logits = torch.randn(3, DRAFTED, VOCABULARY, device=device).bfloat16()
    before = logits.clone()
    requests.step([7, 8, 9])
    requests.lookup.mark_certain(logits, requests.slots)
    assert logits[2].softmax(1)[range(3), TEXT[10:13]].eq(1).all() and torch.equal(logits[:2], before[:2])
    requests.lookup.unmark(logits, requests.slots)
    assert logits[2].isneginf().all() and torch.equal(logits[:2], before[:2])
    logits.copy_(before)
    requests.lookup.unmark(logits, requests.slots)
    assert torch.equal(logits, before)
