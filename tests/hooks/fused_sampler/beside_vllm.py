"""Gives vLLM's sampler and ours the same logits, in batches of mixed settings: `beside_vllm.py STEPS VOCABULARY`.

Off a card, vLLM's top-k is another one, which keeps every tie. There the logits are float32, and have none.
"""

import json
import sys

import torch

if not torch.cuda.is_available():
    import radiance_hooks.testing.cpu.worker  # noqa: F401

from radiance_hooks.hooks.fused_sampler.check import tokens_of
from radiance_hooks.testing.samplers import Samplers

PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.5}
FUSED = [
    {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 0.7, "top_k": 64, "top_p": 0.8, "min_p": 0.05, **PENALTIES},
    {"temperature": 1.4, "top_k": 3, "logit_bias": {5: 13.3, 2050: 12.1}, **PENALTIES},
    {"temperature": 0.6},
    {"top_k": 10**7, **PENALTIES},
    {"temperature": 0, **PENALTIES},
]
BATCHES = {
    "fused": FUSED,
    "processed": [
        *FUSED[:2],
        {"top_k": 1, "logit_bias": dict.fromkeys(range(17), 9.5)},
        {"top_k": 20, "allowed_token_ids": [3, 4, 9]},
    ],
    "top-p alone": [FUSED[0], {"top_p": 0.9}],
    "wide top-k": [FUSED[0], {"top_k": 65}],
}


def compare(settings, drafts, steps, vocabulary):
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    likely, rows = torch.randint(vocabulary, (90,), device=device), len(settings) * (drafts + 1)
    samplers = Samplers(
        [each | {"seed": -(7**20) + at} for at, each in enumerate(settings)], vocabulary, drafts, likely
    )
    found = {"tokens": 0, "requests": 0, "differing": 0}
    for position in range(64, 64 + steps):
        logits = torch.randn(rows, vocabulary, device=device)
        logits[:, likely] = 9 + torch.randn(rows, len(likely), device=device) * (0.1, 3)[position % 2]
        step = samplers.step(logits.to(dtype), logits.argmax(1).roll(1), position)
        if (ours := samplers.ours(step)) is None:
            return None
        for mine, theirs in zip(tokens_of(ours), tokens_of(samplers.stock(step)), strict=True):
            found["tokens"] += len(theirs)
            found["requests"] += 1
            found["differing"] += mine != theirs
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = [int(size) for size in sys.argv[1:]]
    results = {
        f"{name} {drafts}": compare(it, drafts, *sizes) for name, it in BATCHES.items() for drafts in (0, 3)
    }
    print("\n" + json.dumps(results))
