"""Decode many matrices of one encoding and shape at once."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from radiance_hooks.formats.checkpoint.csf.codec import Array, Codec, PartError, Shape
from radiance_hooks.formats.checkpoint.source import Source
from radiance_hooks.formats.checkpoint.tensors import TORCH_DTYPES

# Decoded bytes in a batch. The CPU's stays in cache; a GPU's has to pay for two copies and two launches.
CPU_BYTES, GPU_BYTES = 2 << 20, 32 << 20
MAX_MATRICES = 4096


class Batch:
    """Parts are copied in as they come, so the loader may reuse its buffer at once.

    With a `device`, Triton decodes there. Without one, NumPy does.
    """

    def __init__(
        self, codec: Codec, shapes: Sequence[Shape], shape: Shape, source: Source, device: torch.device | None
    ) -> None:
        self.codec, self.shapes, self.shape, self.source, self.device = codec, shapes, shape, source, device
        self.kind = codec, shape
        budget = CPU_BYTES if device is None else GPU_BYTES
        self.capacity = min(max(1, budget // math.prod(shape)), MAX_MATRICES)
        self.pinned = device is not None and device.type == "cuda"
        self.names: list[str] = []
        self.records: list[Array] = []
        self.buffers: list[torch.Tensor] = []
        self.slots: list[Array] = []

    def add(self, name: str, parts: Sequence[Array]) -> bool:
        """Take one matrix, and say whether the batch is now full. The exceptions must be the caller's own."""
        if not self.buffers:
            self.buffers = [
                torch.empty(
                    self.capacity, *shape, dtype=TORCH_DTYPES[dtype], device="cpu", pin_memory=self.pinned
                )
                for shape, dtype in zip(self.shapes, self.codec.parts.values(), strict=False)
            ]
            self.slots = [buffer.numpy() for buffer in self.buffers]
        index = len(self.names)
        for slot, part in zip(self.slots, parts, strict=False):
            slot[index] = part
        self.names.append(name)
        self.records.append(parts[-1])
        return index + 1 == self.capacity

    def drain(self) -> list[tuple[str, torch.Tensor]]:
        """Check and decode what the batch holds, and empty it."""
        if not (count := len(self.names)):
            return []
        dense = [slot[:count].reshape(count, -1) for slot in self.slots]
        patches = self._patches(dense)
        if self.device is None:
            out = torch.from_numpy(self.codec.decode(dense, patches, self.scratch[:, :count]))
        else:
            words = torch.empty(len(patches), dtype=torch.int64, device="cpu", pin_memory=self.pinned)
            words.numpy()[:] = patches
            staged = [buffer[:count].flatten(1).to(self.device, non_blocking=True) for buffer in self.buffers]
            out = self.codec.launch(staged, words.to(self.device, non_blocking=True), self.shape)
            self.buffers = []  # the copies are still running; torch reuses pinned memory once they end
        names, self.names, self.records = self.names, [], []
        return list(zip(names, out.view(TORCH_DTYPES[self.codec.dtype]).unbind(), strict=True))

    @cached_property
    def scratch(self) -> Array:
        return np.empty((2, self.capacity, *self.shape), np.uint8)

    def _patches(self, dense: Sequence[Array]) -> Array:
        counts = np.array([len(records) for records in self.records])
        try:
            return self.codec.patches(dense, np.concatenate(self.records), counts, self.shape)
        except PartError:
            for index, name in enumerate(self.names):  # find the one at fault
                one = slice(index, index + 1)
                try:
                    self.codec.patches([p[one] for p in dense], self.records[index], counts[one], self.shape)
                except PartError as error:
                    raise self.source.error(f"{name}.{error.part}", str(error)) from None
            raise
