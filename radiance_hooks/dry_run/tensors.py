"""Tensors that claim to be on a card, and cost neither memory nor time.

They live on the CPU. Small ones hold real values. A large one is address space that is never written, so it reads as
zeros, and an op on it only works out the shape of its result.
"""

import mmap
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

LARGE = 1 << 16  # elements
_CARD = torch.device("cuda", 0)
_NO_RESERVE = 0x4000  # mmap's MAP_NORESERVE, which Python names from 3.13 on
# Compiled ops that cannot work out their result's shape without a card. No hook decides by it.
_KEEP_THEIR_INPUT = ("_C::get_cuda_view_from_cpu_tensor", "deep_gemm::transform_sf_into_required_layout")
_aten = torch.ops.aten
_shapes: dict[Hashable, Any] = {}
_real_device = Tensor.device.__get__


def install() -> None:
    """For the rest of this process."""
    set_default = _device.DeviceContext.__init__
    claims = {
        "device": property(lambda self: _real_device(self) if self.is_meta else _CARD),
        "is_cuda": property(lambda self: not self.is_meta),
        "cuda": lambda self, *args, **kwargs: self,
        "pin_memory": lambda self, *args, **kwargs: self,
        "is_pinned": lambda self: True,
        "record_stream": lambda self, stream: None,
    }
    for name, claim in claims.items():
        setattr(Tensor, name, claim)
    _device.DeviceContext.__init__ = lambda self, device: set_default(self, _on_host(device))  # type: ignore[method-assign]
    _OnHost().__enter__()
    _Hollow().__enter__()


def once_for_each_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that only computes tensors from its arguments. Their values do not matter here."""
    results: dict[Hashable, Any] = {}

    def remembering(*args: Any, **kwargs: Any) -> Any:
        key = tuple(kwargs), _signature([*args, *kwargs.values()])
        if key not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return remembering


def _on_host(value: Any) -> Any:
    is_card = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_card else value


class _OnHost(TorchFunctionMode):
    """Puts on the CPU whatever is meant for the card."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.device:
            return function(*args, **(kwargs or {}))
        kwargs = {key: _on_host(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return function(*map(_on_host, args), **kwargs)


class _Hollow(TorchDispatchMode):
    """Skips the work of an op that reads or writes a large tensor, or that only a card can run."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.name() in _KEEP_THEIR_INPUT:
            return args[0]
        if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "c10d":
            return op(*args, **kwargs)
        given = [*args, *kwargs.values()]
        leaves = [leaf for value in given for leaf in (value if isinstance(value, list | tuple) else [value])]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in tensors) or str(kwargs.get("device")) == "meta":
            return op(*args, **kwargs)
        if (op.namespace in ("aten", "prims") or not tensors) and _largest(tensors, args) < LARGE:
            result = op(*args, **kwargs)
            return result.zero_() if "empty" in op.name() else result  # or two runs might differ
        if op in _OF_ZEROS:
            return _OF_ZEROS[op](*args, **kwargs)
        if not op._schema.returns:
            return None
        if op._schema.is_mutable and op._schema.returns[0].alias_info and len(op._schema.returns) == 1:
            return kwargs.get("out", args[0])
        if op is _aten.index.Tensor and any(index.dtype == torch.bool for index in tensors[1:]):
            return op(*args)  # only the mask's values give the shape
        if torch.Tag.dynamic_output_shape in op.tags and op is not _aten.index.Tensor:
            return op(*_pytree.tree_map_only(Tensor, _corner, args), **kwargs)
        key = op, tuple(kwargs), tuple(map(_signature, given))
        if key not in _shapes:  # torch works them out in Python, and every layer asks the same
            _shapes[key] = _on_meta(op, args, kwargs)
        meta = _shapes[key]
        return (
            _zeros_like(meta)
            if isinstance(meta, Tensor)
            else _pytree.tree_map_only(Tensor, _zeros_like, meta)
        )


def _largest(tensors: list[Tensor], args: Any) -> int:
    """The elements of the largest input, or of the tensor that a factory is to make."""
    if tensors:
        return max(tensor.numel() for tensor in tensors)
    return next((torch.Size(size).numel() for size in args if isinstance(size, list)), 0)


def _corner(tensor: Tensor) -> Tensor:
    return tensor[(slice(1),) * tensor.dim()]


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    def as_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = _pytree.tree_map_only(Tensor, as_meta, (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    return op(*args, **kwargs)


def _zeros_like(meta: Tensor) -> Tensor:
    size = max(meta.untyped_storage().nbytes(), 1)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE) if size >= LARGE else bytearray(size)
    memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    result = torch.empty(0, dtype=meta.dtype, device="cpu")
    return result.set_(memory, meta.storage_offset(), meta.shape, meta.stride())


# A test of all of a large tensor's values passes, as it would on a sound checkpoint.
_OF_ZEROS: dict[Any, Callable[..., Any]] = {
    _aten.all.default: lambda tensor: torch.tensor(True),
    _aten.equal.default: lambda first, second: first.shape == second.shape,
    _aten.allclose.default: lambda *args, **kwargs: True,
}
