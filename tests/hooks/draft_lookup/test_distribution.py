"""A copy that replaces a sampled draft leaves the target's distribution as it is, in vLLM's rejection and in ours."""

import json
import math
from types import SimpleNamespace

import pytest

from radiance_hooks.testing import cpu_environment, private_environment

TARGET, DRAFTER, COPIED = [0.1, 0.2, 0.3, 0.4], [0.7, 0.1, 0.05, 0.15], 2


@pytest.mark.parametrize(
    ("environment", "draws"),
    [
        pytest.param(cpu_environment, 200, id="cpu", marks=pytest.mark.matrix),
        pytest.param(private_environment, 4096, id="card", marks=pytest.mark.gpu),
    ],
)
def test_the_next_token_follows_the_target(run_script, environment, draws):
    def is_like_the_target(counts):
        spreads = [3.5 * math.sqrt(draws * share * (1 - share)) for share in TARGET]
        return all(abs(n - draws * p) < most for n, p, most in zip(counts, TARGET, spreads, strict=True))

    found = run_script(__file__, str(draws), environment=environment())
    assert is_like_the_target(found["stock"]) and is_like_the_target(found["ours"])
    assert not is_like_the_target(found["unmarked"])


def draw(count):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        import radiance_hooks.testing.cpu.worker  # noqa: F401
    from radiance_hooks.hooks.fused_sampler.check import tokens_of
    from radiance_hooks.testing.samplers import Samplers
    from radiance_kernels.draft import lookup

    def logits(shares, *shape):
        return torch.tensor(shares + [0] * 60, device=device).log().repeat(*shape, 1)

    lookup._PARTS = 1  # the interpreter's time goes by programs
    text = torch.tensor([*range(10, 20), COPIED, *range(10, 20)], dtype=torch.int32, device=device)
    lengths, slots = text.new_full([count], len(text)), torch.arange(count, device=device)
    contexts = lookup.Contexts(text.repeat(count, 1), lengths, lengths)
    copier = lookup.Lookup(contexts, drafted=1, width=1, window=4, vocabulary=64)
    drafts = copier(contexts, slots, slots[:, None] * 0, lengths * 0, lengths * 0)
    assert drafts.eq(COPIED).all()

    samplers = Samplers([{"seed": seed, "top_k": 4} for seed in range(count)], 64, 1, slots[:1])
    cache = SimpleNamespace(values=logits(DRAFTER, count, 1), row_mapping=None)

    def counts(sample):
        result = sample(samplers.step(logits(TARGET, 2 * count), drafts.repeat(1, 2).flatten(), 64), cache)
        return torch.tensor([tokens[0] for tokens in tokens_of(result)]).bincount(minlength=4).tolist()

    found = {"unmarked": counts(samplers.stock)}
    copier.mark_certain(cache.values, slots)
    return found | {"stock": counts(samplers.stock), "ours": counts(samplers.ours)}


if __name__ == "__main__":
    import sys

    print("\n" + json.dumps(draw(int(sys.argv[1]))))
