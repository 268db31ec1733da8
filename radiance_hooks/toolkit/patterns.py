"""Rewrites for `passes.register`, written as plain torch functions: what to find, and what to put there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from radiance_hooks.toolkit.passes import Rewrite


@dataclass(frozen=True)
class Pattern:
    """`search` and `replace` take the same tensors. `examples` makes some, whose sizes need not be the model's.

    `check` may veto a match: it gets the graph's nodes by the names of `search`'s parameters.
    """

    search: Callable[..., Any]
    replace: Callable[..., Any]
    examples: Callable[[], Sequence[torch.Tensor]]
    check: Callable[[dict[str, torch.fx.Node]], bool] = lambda nodes: True


def replacing(*patterns: Pattern) -> Rewrite:
    """A rewrite that applies `patterns`, the earlier ones first. They are traced when it first runs."""

    @functools.cache
    def matchers() -> list[pattern_matcher.PatternMatcherPass]:
        return list(map(_matcher, patterns))

    return lambda graph: sum(matcher.apply(graph) for matcher in matchers())


def _matcher(pattern: Pattern) -> pattern_matcher.PatternMatcherPass:
    searched: list[bool] = []  # torch traces both functions through `trace`, behind wrappers of its own

    @functools.wraps(pattern.search)
    def search(*tensors: torch.Tensor) -> Any:
        searched.append(True)
        return pattern.search(*tensors)

    def trace(function: Callable[..., Any], args: Sequence[Any], **options: Any) -> torch.fx.GraphModule:
        searched.clear()
        traced = _trace(function, args, **options)
        # A model may size two buffers by two symbols for the same number of tokens, so any size matches.
        for node in traced.graph.nodes if searched else ():
            if node.target is torch.ops.aten.empty.memory_format:
                node.args = (pattern_matcher.Ignored(),)
        return traced

    matcher = pattern_matcher.PatternMatcherPass()
    with torch._guards.tracing(None), unset_fake_temporarily(), FakeTensorMode():
        pattern_matcher.register_replacement(
            search,
            pattern.replace,
            list(pattern.examples()),
            trace,  # type: ignore[arg-type]
            matcher,
            extra_check=lambda match: pattern.check(match.kwargs),
        )
    return matcher


def _trace(function: Callable[..., Any], args: Sequence[Any], **options: Any) -> torch.fx.GraphModule:
    """Into the form that vLLM's passes see: ops that write into an argument are wrapped, views are reshapes."""
    with inductor_config.patch(enable_auto_functionalized_v2=False):
        traced = pattern_matcher.fwd_only(dispatch_functionalize(function), args, **options)
    remove_noop_ops(traced.graph)
    view_to_reshape(traced)
    for node in traced.graph.nodes:
        if (same := _unchanged_input(node)) is not None:
            node.replace_all_uses_with(same)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def _unchanged_input(node: Any) -> Any:
    """The value that `node` only passes on, if any. Such views are gone from a model's graph by now."""
    aten = torch.ops.aten
    source: Any = node.args[0] if node.args else None
    if node.target is aten.reshape.default:
        return (
            source
            if statically_known_true(sym_eq(node.meta["val"].shape, source.meta["val"].shape))
            else None
        )
    if node.target is aten.permute.default and source.target is aten.permute.default:
        order = [source.args[1][axis] % len(node.args[1]) for axis in node.args[1]]
        return source.args[0] if order == sorted(order) else None
    return None
