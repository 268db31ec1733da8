"""A whole MoE block, bound to its weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from radiance_kernels.common.checks import check_activation, check_partner, check_weight
from radiance_kernels.common.launch import for_tma
from radiance_kernels.gemm.plans import Plan
from radiance_kernels.moe import plans, scores
from radiance_kernels.moe.grouping import Grouped
from radiance_kernels.moe.plans import AnyExperts
from radiance_kernels.moe.seating import Finish, Seated
from radiance_kernels.moe.weights import MOST_EXPERTS, Experts, Router

_GROUPED_TOKENS = 16  # Up to this many tokens, grouping them in one program is faster than two launches.

Launch = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], None]


class Routed(NamedTuple):
    out: Tensor  # [tokens, hidden]. Padding gets zeros.
    ids: Tensor  # int32 [tokens, top_k], the likeliest first. Padding gets -1.
    weights: Tensor  # float32 [tokens, top_k]


class MoeBlock:
    """`shared` is one expert like the routed ones, and needs the router's `shared_gate`."""

    def __init__(self, router: Router, routed: AnyExperts, shared: Experts | None = None) -> None:
        _check_weights(router, routed, shared)
        self.router, self.routed, self.shared = router, routed, shared
        self.has_pipeline = plans.has_pipeline(routed)
        self.use(plans.choices(routed, router.top_k, self.has_pipeline))

    def use(self, choices: dict[float, Plan]) -> None:
        """The keys are the most tokens that each plan takes, in rising order."""
        self.choices = choices
        self.launches = {most: self._launch(plan, most) for most, plan in choices.items()}

    def plan_for(self, tokens: int) -> Plan:
        return next(plan for most, plan in self.choices.items() if tokens <= most)

    @property
    def token_buckets(self) -> list[int]:
        """One token count for each variant: after a call with each, no other count compiles anything."""
        return sorted({1, *(int(limit) + 1 for limit in (*list(self.launches)[:-1], *scores.LIMITS))})

    def __call__(
        self,
        x: Tensor,
        logits: Tensor | None = None,
        padding: Tensor | None = None,
        finish: Finish | None = None,
    ) -> Routed:
        """`logits` are those of `score` or `norm_and_score`. `padding` has a bool for each token.

        `finish` may be called in the place of the last launch, with `out` and the terms whose sum belongs there.
        """
        x, tokens = self._checked(x), len(x)
        if padding is not None and (padding.shape != (tokens,) or padding.dtype != torch.bool):
            raise ValueError(f"padding must be {tokens} bools, not {padding.dtype} {list(padding.shape)}")
        ids = x.new_empty((tokens, self.router.top_k), dtype=torch.int32)
        result = Routed(torch.empty_like(x), ids, torch.empty_like(ids, dtype=torch.float32))
        if tokens:
            launch = next(launch for most, launch in self.launches.items() if tokens <= most)
            if isinstance(launch, Seated) and self.router.first is None:
                launch = functools.partial(launch, finish=finish)
            with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
                launch(*result, x, self.score(x) if logits is None else logits, padding)
        return result

    def quantises(self, tokens: int) -> bool:
        """Whether this many tokens' activations are rounded to FP8, for each 128 values as in vLLM."""
        is_grouped = tokens > 1 or self.router.first is not None
        return self.has_pipeline and is_grouped and self.routed.activations is None

    def score(self, x: Tensor) -> Tensor:
        """The logits, [tokens, `router.sizes.pitch`]. The shared expert's follows those of the routed ones."""
        return scores.logits_of(self.router, self._checked(x))

    def norm_and_score(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`rms_norm(x + residual) * (1 + weight)`, `x + residual` and the router's logits."""
        x = self._checked(x)
        check_partner("residual", residual, x, (x.shape[0], x.shape[1]))
        if check_weight(weight, x) != x.shape[1]:
            raise ValueError(f"weight has {len(weight)} elements, but x has {x.shape[1]} columns")
        return scores.norm_and_logits(self.router, x, for_tma(residual), weight, eps)

    def _launch(self, plan: Plan, most: float) -> Launch:
        routing = self.router.sizes.on_rank(self.router.first, self.routed.shape[0])
        dtype, holds_all = self.router.weight.dtype, self.router.first is None
        if most == 1 and holds_all and self.has_pipeline and isinstance(self.routed, Experts):
            from radiance_kernels.moe import single  # Gluon, which other cards' builds of Triton may lack

            return single.Single(self.router, self.routed, self.shared, single.Plan())
        gemms = plans.gemms(self.routed, self.shared, routing.pairs, plan, dtype, self.has_pipeline)
        if most <= _GROUPED_TOKENS and plan.tokens <= _GROUPED_TOKENS:
            return Grouped(routing, gemms, int(most))
        return Seated(routing, gemms, most)

    def _checked(self, x: Tensor) -> Tensor:
        hidden, weight = check_activation("x", x)[1], self.router.weight
        if (hidden, x.dtype, x.device) != (weight.shape[1], weight.dtype, weight.device):
            wanted = f"{weight.dtype} [tokens, {weight.shape[1]}] on {weight.device}"
            raise ValueError(f"x must be {wanted}, not {x.dtype} {list(x.shape)} on {x.device}")
        return for_tma(x)


def _check_weights(router: Router, routed: AnyExperts, shared: Experts | None) -> None:
    for name, experts in ("routed", routed), ("shared", shared):
        if experts is not None and (flaw := experts.flaw()):
            raise ValueError(f"the {name} experts cannot be read: {flaw}")
    (count, hidden, _), dtype = routed.shape, router.weight.dtype
    if router.first is not None:
        if not 0 <= router.first <= len(router.weight) - count:
            raise ValueError(f"{count} experts from {router.first} on are not among {len(router.weight)}")
        count = len(router.weight)
    if (shared is None) != (router.shared_gate is None):
        raise ValueError("a shared expert and the router's shared_gate come together")
    for name, gate, rows in ("weight", router.weight, count), ("shared_gate", router.shared_gate, 1):
        if gate is not None and (gate.shape, gate.dtype, gate.is_contiguous()) != (
            (rows, hidden),
            dtype,
            True,
        ):
            raise ValueError(f"the router's {name} must be a contiguous {dtype} [{rows}, {hidden}]")
    if routed.activations not in (None, dtype):
        raise TypeError(f"the experts are {routed.activations}, but the router is {dtype}")
    if not 0 < router.top_k <= count <= MOST_EXPERTS:
        raise ValueError(
            f"top_k is {router.top_k} of {count} experts, and there may be {MOST_EXPERTS} at most"
        )
    if shared is not None and (len(shared.down) != 1 or shared.interleave or not shared.is_like(routed)):
        raise ValueError("shared must be one expert, not interleaved, of the routed experts' size and format")
    tensors = [part for part in (*router, *routed.tensors, *(shared or ())) if isinstance(part, Tensor)]
    if any(part.device != router.weight.device or part.data_ptr() % 16 for part in tensors):
        raise ValueError("all weights and scales must be on one device, and aligned to 16 bytes")
