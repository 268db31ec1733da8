"""A whole MoE block for a few tokens, bound to its weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from radiance_kernels.common.checks import check_activation, check_partner, check_weight
from radiance_kernels.common.launch import for_tma, target_of
from radiance_kernels.common.support import is_hopper
from radiance_kernels.moe import portable, routing
from radiance_kernels.moe.four_bit import FourBitExperts, gemms
from radiance_kernels.moe.grouping import Grouped
from radiance_kernels.moe.weights import MOST_EXPERTS, Experts, Router

MOST_TOKENS = 64
_SCORED_TOGETHER = 8  # tokens. Beyond these, a program of the router takes several in turn.

AnyExperts = Experts | FourBitExperts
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
        self._target = target_of(router.weight.device)
        self.has_pipeline = False
        self.launches = self._plan()  # by the most tokens that each takes

    def __call__(self, x: Tensor, logits: Tensor | None = None, padding: Tensor | None = None) -> Routed:
        """`logits` are those of `score` or `norm_and_score`. `padding` has a bool for each token."""
        x, tokens = self._checked(x), len(x)
        if padding is not None and (padding.shape != (tokens,) or padding.dtype != torch.bool):
            raise ValueError(f"padding must be {tokens} bools, not {padding.dtype} {list(padding.shape)}")
        ids = x.new_empty((tokens, self.router.top_k), dtype=torch.int32)
        result = Routed(torch.empty_like(x), ids, torch.empty_like(ids, dtype=torch.float32))
        if tokens:
            launch = next(launch for most, launch in self.launches.items() if tokens <= most)
            with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
                launch(*result, x, self.score(x) if logits is None else logits, padding)
        return result

    def quantises(self, tokens: int) -> bool:
        """Whether so many tokens' activations are rounded to FP8, for each 128 values as in vLLM."""
        return self.has_pipeline and tokens > 1 and self.routed.activations is None

    def score(self, x: Tensor) -> Tensor:
        """The logits, [tokens, `router.pitch`]. The shared expert's follows those of the routed ones."""
        return self._score(None, None, self._checked(x), None, None, 0.0)

    def norm_and_score(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`rms_norm(x + residual) * (1 + weight)`, `x + residual` and the router's logits, in one launch."""
        x = self._checked(x)
        check_partner("residual", residual, x, (x.shape[0], x.shape[1]))
        if check_weight(weight, x) != x.shape[1]:
            raise ValueError(f"weight has {len(weight)} elements, but x has {x.shape[1]} columns")
        normed, total = torch.empty_like(x), torch.empty_like(x)
        return normed, total, self._score(normed, total, x, for_tma(residual), weight, eps)

    def _score(
        self,
        normed: Tensor | None,
        total: Tensor | None,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        eps: float,
    ) -> Tensor:
        (count, hidden), tokens = self.router.weight.shape, len(x)
        logits, rows = x.new_empty((tokens, self.router.pitch)), 2 if tokens == 1 else 8
        chunk = min(triton.next_power_of_2(hidden), max(math.gcd(hidden, 2048), 1024))
        with torch.cuda.device(x.get_device()):
            routing.score[triton.cdiv(count + 1, rows), min(tokens, _SCORED_TOGETHER)](
                *(
                    logits,
                    normed,
                    total,
                    x,
                    residual,
                    weight,
                    eps,
                    self.router.weight,
                    self.router.shared_gate,
                    tokens,
                ),
                *(count, logits.shape[1], hidden, rows, chunk, *self._target),
                num_warps=max(1, chunk // 256),
                **self._target.options,
            )
        return logits

    def _plan(self) -> dict[int, Launch]:
        if isinstance(self.routed, FourBitExperts):
            self.has_pipeline = gemms.has_pipeline(self.routed)
            (both, columns), *_ = gemms.gemms_for(self.routed, self.router.top_k).values()
            width, dtype = self.routed.shape[2], self.routed.activations
            counts = (1,) * self.has_pipeline + (columns, 32, MOST_TOKENS)
            return {most: Grouped(self.router, width, both, most, columns, dtype) for most in counts}
        weights = self.router, self.routed, self.shared
        if is_hopper(self.router.weight.device):
            from radiance_kernels.moe import hopper  # Gluon, which other cards' builds of Triton may lack

            if hopper.supports(self.routed):
                self.has_pipeline = True
                return dict(hopper.launches(*weights))
        return {tokens: portable.launch(*weights, tokens) for tokens in (16, MOST_TOKENS)}

    def _checked(self, x: Tensor) -> Tensor:
        (tokens, hidden), weight = check_activation("x", x), self.router.weight
        if tokens > MOST_TOKENS or (hidden, x.dtype, x.device) != (
            weight.shape[1],
            weight.dtype,
            weight.device,
        ):
            wanted = f"{weight.dtype} [at most {MOST_TOKENS}, {weight.shape[1]}] on {weight.device}"
            raise ValueError(f"x must be {wanted}, not {x.dtype} {list(x.shape)} on {x.device}")
        return for_tma(x)


def _check_weights(router: Router, routed: AnyExperts, shared: Experts | None) -> None:
    for name, experts in ("routed", routed), ("shared", shared):
        if experts is not None and (flaw := experts.flaw()):
            raise ValueError(f"the {name} experts cannot be read: {flaw}")
    (count, hidden, _), dtype = routed.shape, router.weight.dtype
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
