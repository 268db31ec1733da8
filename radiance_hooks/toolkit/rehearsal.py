"""Finds the parameters that a checkpoint's tensors would go into, without loading them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

Weights = Iterable[tuple[str, Tensor]]


def rehearse_loading(
    model: Any, weights: Weights, watched: Collection[str], visit: Callable[[str, Tensor], None]
) -> None:
    """Writes nothing, and calls `visit` with the name of each watched parameter and a tensor that would go into it.

    Only the model's own `load_weights` knows where a checkpoint's names lead.
    """
    tensors = (*model.named_parameters(), *model.named_buffers())
    with contextlib.ExitStack() as stack:
        for name, tensor in tensors:
            name = name.replace(".base_layer.", ".")
            stack.enter_context(
                _loaded_by(tensor, functools.partial(visit, name) if name in watched else None)
            )
        type(model).load_weights(model, weights)


@contextlib.contextmanager
def _loaded_by(tensor: Any, visit: Callable[[Tensor], None] | None) -> Iterator[None]:
    def loader(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
        if visit is not None:
            visit(loaded_weight)
        return True  # an expert's loader says whether the expert is on this rank

    attributes = dict(vars(tensor))
    tensor.weight_loader = loader
    try:
        yield
    finally:
        vars(tensor).clear()
        vars(tensor).update(attributes)
