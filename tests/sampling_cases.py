"""One request's settings as the sampling kernels take them, and noise that shows where they cut."""

import torch
import triton
import triton.language as tl

from radiance_kernels import reference, sampling


@triton.jit
def _worst(scores, ids, seed, position, temperature):
    """The last of the least likely tokens that are left. A greedy row gets its best."""
    lanes, left = tl.arange(0, scores.shape[0]), scores > float("-inf")
    least = tl.min(tl.where(left, scores, float("inf")), 0)
    last = tl.max(tl.where(left & (scores == least), lanes, 0), 0)
    return tl.max(scores, 0), tl.where(temperature == 0.0, tl.argmax(scores, 0), last)


@triton.jit
def _half(seed, position):
    return tl.full((), 0.5, tl.float32)


@triton.jit
def _gumbel(scores, ids, seed, position, temperature):
    if temperature != 0.0:
        scores -= tl.log(-tl.log(tl.rand(seed + (position.to(tl.int64) << 32), ids.to(tl.uint32))))
    return tl.max(scores, 0, return_indices=True)


@triton.jit
def _uniform(seed, position):
    return tl.rand(seed + 1, position.to(tl.uint32))


WORST, RANDOM = sampling.Noise(_worst, _half), sampling.Noise(_gumbel, _uniform)


class Case:
    """The request has the second of two slots. The first has other values, so that reading it would show."""

    def __init__(self, device, vocabulary, seed=0, generated=(), prompt=(), bias=(), **given):
        def column(name, default, dtype=torch.float32):
            return torch.tensor([3, given.get(name, default)], dtype=dtype, device=device)

        self.device = device
        top_k, seeds = column("top_k", max(vocabulary, 65), torch.int32), column("", seed, torch.int64)
        self.settings = sampling.Settings(
            column("temperature", 1), top_k, column("top_p", 1), column("min_p", 0), seeds
        )
        times = torch.ones(2, vocabulary, dtype=torch.int32)
        times[1] = torch.bincount(torch.tensor(generated, dtype=torch.int64), minlength=vocabulary)
        words = torch.full((2, -(-vocabulary // 32)), -1)
        words[1] = 0
        for token in set(prompt):
            words[1, token // 32] += 1 << token % 32
        penalties = column("repetition", 1), column("frequency", 0), column("presence", 0)
        pairs = torch.ones(2, 4, 2, device=device)
        pairs[1, : len(bias)] = torch.tensor(bias).view(-1, 2)
        biases = column("", len(bias), torch.int32), pairs[..., 0].int(), pairs[..., 1].contiguous(), 4
        self.penalties = sampling.Penalties(*penalties, words.int().to(device), times.to(device), *biases)

    def distribution(self, logits, drafts=()):
        return reference.distribution(logits, 1, self.settings, self.penalties, drafts)

    def sample(self, logits, noise, processed=False, shard=None):
        penalties = None if processed else self.penalties
        return sampling.sample(
            logits, self._rows(len(logits)), self.settings, penalties, noise, shard=shard
        ).tolist()

    def verify(self, logits, drafts, noise, rates=None, shard=None):
        """`drafts` has a list for each request. Returns the tokens that each gets."""
        steps = [step for some in drafts for step in range(len(some) + 1)]
        tokens = [token for some in drafts for token in (0, *some)]
        starts = [row for row, step in enumerate([*steps, 0]) if step == 0]
        steps, tokens, starts = (torch.tensor(it).int().to(self.device) for it in (steps, tokens, starts))
        rows = self._rows(len(logits))._replace(step=steps, token=tokens)
        rates = rates and torch.tensor(rates, device=self.device)
        sampled, counts = sampling.verify(
            logits, rows, starts, max(map(len, drafts)), self.settings, self.penalties, noise, rates, shard
        )
        return [row[:count] for row, count in zip(sampled.tolist(), counts.tolist(), strict=True)]

    def _rows(self, count):
        positions = torch.arange(count, device=self.device)
        return sampling.Rows(torch.ones_like(positions), positions)
