"""Takes back what was assigned to a layer."""

import collections
import contextlib
import copy
from collections.abc import Callable
from typing import Any

_CONTAINERS = (dict, collections.OrderedDict, list, set)


def snapshot(layer: Any, *others: Any) -> Callable[[], None]:
    """Returns a function that undoes assignments to the layer, its children and `others`. Tensors are not copied."""
    saved = [
        (holder, {k: copy.copy(v) if type(v) in _CONTAINERS else v for k, v in vars(holder).items()})
        for holder in (*layer.modules(), *others)
    ]
    tensors = []
    for tensor in (*layer.parameters(), *layer.buffers()):
        with contextlib.suppress(ValueError):  # vLLM's online rotations refuse to give their matrices' data
            tensors.append((tensor, tensor.data))

    def restore() -> None:
        for holder, attributes in saved:
            vars(holder).clear()
            vars(holder).update(attributes)
        for tensor, data in tensors:
            tensor.data = data

    return restore
