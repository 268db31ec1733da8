"""An Inductor pass for a family that adds the residual itself: the sum moves into our norm."""

import operator
from typing import Any

import torch

_VIEWS = torch.ops.aten.view.default, torch.ops.aten.reshape.default
_KEEP = 5  # the place of that argument in the op's schema


def fold_sums(graph: torch.fx.Graph) -> int:
    """Returns the number of norms that it has met."""
    norms = graph.find_nodes(op="call_function", target=torch.ops.radiance_kernels.add_rms_quant.default)
    for norm in norms:
        total: Any = norm.args[0]
        while total.target in _VIEWS:
            total = total.args[0]
        if norm.args[1] is None and not norm.args[_KEEP] and _is_plain_sum(total, norm):
            _fold(graph, norm, total)
    graph.eliminate_dead_code()
    return len(norms)


def _is_plain_sum(total: Any, norm: Any) -> bool:
    """Whether it adds two tensors of its own shape and type, and nothing else reads it before the norm."""
    if total.target is not torch.ops.aten.add.Tensor or total.kwargs:
        return False
    result, values = total.meta["val"], [getattr(term, "meta", {}).get("val") for term in total.args]
    is_alike = all(
        isinstance(value, torch.Tensor) and (value.dtype, value.shape) == (result.dtype, result.shape)
        for value in values
    )
    return is_alike and all(user > norm or _leads_only_to(user, norm) for user in total.users)


def _leads_only_to(node: Any, norm: Any) -> bool:
    return node is norm or (node.target in _VIEWS and all(_leads_only_to(user, norm) for user in node.users))


def _fold(graph: torch.fx.Graph, norm: Any, total: Any) -> None:
    def call(target: Any, *args: Any) -> torch.fx.Node:
        node = graph.call_function(target, args)
        with total.meta["val"].fake_mode:
            node.meta["val"] = target(*torch.fx.map_arg(args, lambda each: each.meta["val"]))
        return node

    width = total.meta["val"].shape[-1]
    with graph.inserting_before(norm):
        terms = [call(torch.ops.aten.reshape.default, term, [-1, width]) for term in total.args]
        fused = call(norm.target, *terms, *norm.args[2:])
        written = call(operator.getitem, fused, len(fused.meta["val"]) - 1)
        written = call(
            torch.ops.aten.reshape.default, written, [*[1] * (total.meta["val"].dim() - 2), -1, width]
        )
    norm.replace_all_uses_with(fused)
    total.replace_all_uses_with(written, delete_user_cb=lambda user: user > written)
    graph.erase_node(norm)
