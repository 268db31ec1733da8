"""A step of a gated delta net (GDN): the short convolution, then the delta rule."""

from radiance_kernels.gdn.decode import MOST_TOKENS, Cache, Parameters, Requests, gdn_decode
from radiance_kernels.gdn.mixed import gdn_mixed
from radiance_kernels.gdn.replay import Drafted, Plain, Replayed, Rings, gdn_replay
from radiance_kernels.gdn.schedule import Batch, Schedule, Slots

__all__ = [
    "MOST_TOKENS",
    "Batch",
    "Cache",
    "Drafted",
    "Parameters",
    "Plain",
    "Replayed",
    "Requests",
    "Rings",
    "Schedule",
    "Slots",
    "gdn_decode",
    "gdn_mixed",
    "gdn_replay",
]
