"""Between safetensors entries and torch tensors."""

from pathlib import Path

import torch

from radiance_hooks.formats.checkpoint.shards import Entry

TORCH_DTYPES = {
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_name(tensor: torch.Tensor) -> str:
    return _NAMES.get(tensor.dtype, str(tensor.dtype))


def describe(name: str, tensor: torch.Tensor, location: str) -> Entry:
    """An entry for a tensor whose file cannot be read directly."""
    return Entry(name, dtype_name(tensor), tuple(tensor.shape), Path(location))


def load(entry: Entry) -> torch.Tensor:
    dtype = TORCH_DTYPES[entry.dtype]
    if not entry.size:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(entry.read(), dtype=dtype).view(entry.shape)
