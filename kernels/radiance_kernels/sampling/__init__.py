"""Penalties, temperature, top-k, top-p, min-p and the draw, with drafts or without.

`scan` reads every logit once and leaves a summary of each row. `pick` finds a row's token from that summary and a few
of its logits. With drafts, `settle` ends each request at its first rejected draft.
"""

from radiance_kernels.sampling.calls import KERNELS, MOST_VOCABULARY, Noise, Shard, sample, verify
from radiance_kernels.sampling.pick import MOST_TOP_K
from radiance_kernels.sampling.scores import Ids, Penalties, Rows, Settings

__all__ = [
    "KERNELS",
    "MOST_TOP_K",
    "MOST_VOCABULARY",
    "Ids",
    "Noise",
    "Penalties",
    "Rows",
    "Settings",
    "Shard",
    "sample",
    "verify",
]
