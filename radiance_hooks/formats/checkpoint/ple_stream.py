"""Replace the NVFP4 table shards in a weight stream with BF16 ones."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from radiance_hooks.formats.checkpoint import ple, tensors
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.shards import Entry
from radiance_hooks.formats.checkpoint.source import Source, Stream, Weights

CPU_CHUNK, GPU_CHUNK = 128 << 10, 32 << 20  # packed bytes at a time


def expand_shard(
    packed: torch.Tensor, block_scale: torch.Tensor, global_scale: torch.Tensor, device: torch.device | None
) -> torch.Tensor:
    """One shard in BF16, made in row chunks: by Triton on `device`, or without one by NumPy."""
    from radiance_kernels.loading.nvfp4 import nvfp4_dequant_into, nvfp4_dequant_reference

    rows, width = packed.shape
    out = torch.empty(rows, 2 * width, dtype=torch.bfloat16, device=device or "cpu")
    step = max(1, (CPU_CHUNK if device is None else GPU_CHUNK) // width)
    chunks = [slice(first, first + step) for first in range(0, rows, step)]
    if device is not None:
        global_scale = global_scale.to(device)
        for at in chunks:
            nvfp4_dequant_into(out[at], packed[at].to(device), block_scale[at].to(device), global_scale)
        return out
    # A scale byte and a packed byte decide two outputs, so a table of 65,536 words holds every answer.
    byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    every_scale = byte[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    answers = (
        nvfp4_dequant_reference(byte.repeat(256, 1), every_scale, global_scale).view(torch.int32).numpy()
    )
    words, scales = out.view(torch.int32).numpy(), block_scale.view(torch.uint8).cpu().numpy()
    for at in chunks:
        index = (scales[at].astype(np.uint16) << 8).repeat(8, axis=1)
        index |= packed[at].cpu().numpy()
        answers.take(index, out=words[at], mode="wrap")  # the default mode would buffer `out`
    return out


class TableExpander:
    """Expands the tables of one stream for which `wanted` is true. Every other tensor passes untouched.

    A shard's scales are read straight from their files when its weight arrives, so nothing waits in memory.
    Where the files cannot be read, the packed table is kept until the stream ends.
    """

    def __init__(
        self,
        source: Source,
        device: Callable[[], torch.device | None] = lambda: None,
        wanted: Callable[[ple.Table], bool] = lambda table: True,
    ) -> None:
        self.source, self.device, self.wanted = source, device, wanted
        self.expanded = 0  # shards
        self._held: dict[str, torch.Tensor] = {}
        self._seen: set[str] = set()

    def __call__(self, weights: Weights) -> Stream:
        for item in weights:
            name, tensor = item
            if ple.MARK not in name or not ple.table_of(name, tensors.dtype_name(tensor)):
                yield item
                continue
            if name in self._seen:
                raise self.source.error(name, "it is repeated")
            self._seen.add(name)
            if self.source.readable:
                yield from self._convert(name, tensor)
            else:
                self._held[name] = tensor.to("cpu", copy=True)  # the loader may overwrite its buffer
        for name in list(self._held):
            yield from self._convert(name, self._held[name])
            if name.endswith(".weight"):
                del self._held[name]
        for name, shard in self._plan.items() if self._seen else ():
            if shard and name not in self._seen and not self.source.filtered(name):
                raise shard.packed.error("it is missing from the weight stream")

    @cached_property
    def _plan(self) -> dict[str, ple.TableShard | None]:
        """The names of the tensors that this expander consumes. Each packed weight maps to its shard."""
        held = [tensors.describe(name, tensor, self.source.location) for name, tensor in self._held.items()]
        plan: dict[str, ple.TableShard | None] = {}
        for table in ple.find_tables(held or self.source.entries_near(ple.MARK)).values():
            for entry in {shard.global_scale for shard in table.shards}:
                ple.check_global_scale(entry, self._load(entry).item())
            if self.wanted(table):
                plan |= {entry.name: None for entry in table.members}
                plan |= {shard.packed.name: shard for shard in table.shards}
        return plan

    def _load(self, entry: Entry) -> torch.Tensor:
        return tensors.load(entry) if self.source.readable else self._held[entry.name]

    def _convert(self, name: str, tensor: torch.Tensor) -> Stream:
        if name not in self._plan:
            yield name, tensor
        elif shard := self._plan[name]:
            if tensor.dtype != torch.uint8 or tensor.shape != shard.packed.shape:
                raise CheckpointError.about(name, shard.packed.file, "the loader read it differently")
            self.expanded += 1
            scales = self._load(shard.block_scale), self._load(shard.global_scale)
            yield name, expand_shard(tensor, *scales, self.device())
