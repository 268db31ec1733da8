"""The check at load. Before a layer depends on a kernel, each variant is compiled and compared with its torch twin.

A twin shares our blind spots, so what the kernel replaces is also compared with vLLM's own module.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from radiance_hooks import KernelError
from radiance_hooks.binding import compat
from radiance_hooks.engine import ledger
from radiance_hooks.engine.snapshot import snapshot

_verdicts: dict[Hashable, str | None] = {}


def once(kernel: str, variant: Hashable, check: Callable[[], object]) -> None:
    """Run `check` for the first layer that needs this variant. Any error leaves all of them to stock."""
    key = kernel, variant
    if key not in _verdicts:
        try:
            with ledger.rehearsal(), torch.no_grad(), _waiting_before_launches():
                check()
            _verdicts[key] = None
        except Exception as error:
            _verdicts[key] = f"{kernel} failed its check at load: {type(error).__name__}: {error}"
    if reason := _verdicts[key]:
        raise KernelError(reason)


@contextlib.contextmanager
def _waiting_before_launches() -> Iterator[None]:
    """Our kernels read their weights while the kernel before still runs, and in a check that one may write them."""

    def wait(launch: object) -> None:
        torch.cuda.synchronize()

    triton.knobs.runtime.launch_enter_hook.add(wait)
    try:
        yield
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(wait)


def each(kernel: str, check: Callable[[], object]) -> None:
    """`once`, for a check that every layer must pass by itself."""
    once(kernel, object(), check)


@contextlib.contextmanager
def tentatively(layer: Any, *others: Any) -> Iterator[None]:
    """Whatever the block assigns to the layer, its children or `others` is taken back.

    So are the workspaces that vLLM's kernels make on first use. Now they would land in the weights' memory pool, all
    of which a level 2 sleep discards before vLLM 0.34.
    """
    restore = snapshot(layer, *others)
    workspaces = [(held, set(held)) for held in compat.persistent_workspaces()]
    try:
        with ledger.rehearsal(), torch.no_grad():
            yield
    finally:
        restore()
        for held, earlier in workspaces:
            for key in held.keys() - earlier:
                del held[key]


@contextlib.contextmanager
def as_stock(layer: Any, kernel: Any, repack: Callable[[Any], None] | None) -> Iterator[None]:
    """`tentatively`, with the layer ready for vLLM's kernel. One that is still loading needs that kernel's `repack`."""
    with tentatively(layer, *filter(None, [kernel])):
        if repack is not None:
            _clone_parameters(layer)
            repack(layer)
        yield


def _clone_parameters(layer: torch.nn.Module) -> None:
    """vLLM's kernel may repack them in place."""
    clones: dict[int, Any] = {}
    for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
        if id(parameter) not in clones:  # one parameter may have two names
            clones[id(parameter)] = parameter.data.clone().as_subclass(type(parameter))
            vars(clones[id(parameter)]).update(vars(parameter))
        layer._parameters[name] = clones[id(parameter)]


@contextlib.contextmanager
def beside(name: str) -> Iterator[None]:
    """Adds the name of vLLM's class to the error of a comparison that fails in the block."""
    try:
        yield
    except ArithmeticError as error:
        raise ArithmeticError(f"beside {name}, {error}") from None


def build_of(layer: Any) -> Any:
    """A key that is equal for layers that differ only in their names and in the values of their tensors."""

    def attribute(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype
        return value if isinstance(value, bool | float) else type(value)

    return tuple(
        (
            type(module),
            tuple((name, attribute(value)) for name, value in vars(module).items()),
            tuple((name, None if part is None else part.dtype) for name, part in module._parameters.items()),
            tuple(part.shape for part in module._parameters.values() if part is not None and module is layer),
            tuple(map(id, (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))),
        )
        for module in layer.modules()
    )
