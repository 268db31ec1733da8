"""A packed layer in `state_dict()`. Only vLLM's own saving gets one, because it is known to read once and never write.

A plain copy would lose whatever is written into it, and would fall behind at the next reload.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.toolkit import repacked

_RUN = 2048  # rows that are unpacked at a time, because the KV cache has filled the card
_copies: ContextVar[dict[int, Tensor] | None] = ContextVar("copies", default=None)  # by the words' address


@contextlib.contextmanager
def saving() -> Iterator[None]:
    token = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(token)


def plain_weight_or_refusal(layer: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """The copy is on the CPU, and tied layers share it."""
    from radiance_kernels.formats.packed_bf16 import unpack

    if (copies := _copies.get()) is None:
        raise repacked.refusal(HOOK, f"{prefix}weight", "state_dict() cannot share its memory")
    gemm, address = layer.quant_method.radiance_gemm, layer.weight.data_ptr()
    if address not in copies:
        copies[address] = torch.empty((gemm.rows, gemm.depth), dtype=gemm.dtype, device="cpu")
        for start in range(0, gemm.rows, _RUN):
            rows = slice(start, start + _RUN)
            copies[address][rows] = unpack(gemm.layout([layer.weight.data]), rows)
    state[f"{prefix}weight"] = copies[address]
