"""One layer's block: from vLLM's call to our kernels, and back."""

import functools
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import fired, noop
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.moe_block import HOOK
from radiance_hooks.hooks.moe_block.next_norm import NextNorm
from radiance_hooks.linears import all_reduce, experts
from radiance_hooks.toolkit.addresses import addresses_of
from radiance_hooks.toolkit.wrapping import has_forward_hooks
from radiance_kernels.moe import AnyExperts, Experts, MoeBlock, Router

Weights = tuple[Router, AnyExperts, Experts | None]


def weights_of(runner: Any, with_shared: bool = True) -> Weights | str:
    """The runner's current weights. The shared expert is included only if it is like the routed ones."""
    routed, mlp = experts.routed_experts(runner.routed_experts), shared_mlp(runner)
    if isinstance(routed, str):
        return routed
    is_gated_mlp = with_shared and compat.is_dense_mlp(mlp) and mlp.expert_gate is not None
    shared = experts.shared_expert(mlp) if is_gated_mlp else None
    if shared is not None and not shared.is_like(routed):
        shared = None
    gate = None if shared is None else mlp.expert_gate.weight
    first = experts.first_held(runner.routed_experts)
    return (
        Router(runner.gate.weight, runner.router.top_k, runner.router.renormalize, gate, first),
        routed,
        shared,
    )


def shared_mlp(runner: Any) -> Any:
    return None if runner.shared_experts is None else runner.shared_experts._layer


class Block:
    """`in_op` means that it runs inside vLLM's MoE op, which returns the shared expert's result separately."""

    def __init__(self, runner: Any, kernels: MoeBlock, most_tokens: int, in_op: bool) -> None:
        self._runner, self._most_tokens, self._in_op = runner, most_tokens, in_op
        self._holders = [module for module in runner.modules() if module._parameters]
        self._bypassed = [runner.gate, *(() if kernels.shared is None else shared_mlp(runner).modules())]
        self._kernels, self._addresses = kernels, addresses_of(*self._holders)
        self._format = experts.format_of(kernels.routed)
        self._report_repack = getattr(runner.routed_experts.quant_method.apply, "report", noop)
        self._alone: MoeBlock | None = None
        # The norm's result, the residual and the logits.
        self._scored: tuple[Tensor, Tensor, Tensor] | None = None
        self.next_norm: NextNorm | None = None

    def takes(self, x: Tensor) -> bool:
        return len(x) <= self._most_tokens

    def norm(self, module: Any, x: Tensor, residual: Tensor) -> tuple[None, Tensor, Tensor] | None:
        """Runs the norm and the router together. Returns None where vLLM fuses the norm with the all-reduce."""
        if module.reduce_inputs:
            if all_reduce.is_fused_with_norm(x):
                return None
            x = names.tensor_model_parallel_all_reduce(x)
        fired(HOOK, site="norm")
        normed, total, logits = self.kernels().norm_and_score(
            x, residual, module.weight, module.variance_epsilon
        )
        self._scored = normed, total, logits
        return None, normed, total

    def run(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """The block's result on this rank. If that is a pair, vLLM adds the two before its all-reduce."""
        scored, self._scored = self._scored, None
        _, residual, logits = (
            scored if scored and scored[0].data_ptr() == x.data_ptr() else (None, None, None)
        )
        kernels, router, mlp = self.kernels(), self._runner.router, shared_mlp(self._runner)
        if has_forward_hooks(self._bypassed):
            # vLLM's experts cannot step in: their workspace is locked at the size that they needed at start-up.
            kernels, logits = self._routed_only(kernels), self._vllms_logits(x)
        fired(HOOK, site="experts", format=self._format, shared_expert=kernels.shared is not None)
        self._report_repack()
        apart, shared = mlp is not None and kernels.shared is None, self._runner.shared_experts
        on_side_stream = apart and shared.maybe_forward_async(x)
        finish = None
        if self.next_norm and residual is not None and not apart and self.next_norm.may_run_ahead():
            finish = functools.partial(self.next_norm.run_ahead, residual)
        out, ids, weights = kernels(x, logits, names.get_moe_padding_mask(len(x)), finish)
        vars(router)["radiance_routes"] = weights, ids
        try:
            router.select_experts(x, None)
        finally:
            del vars(router)["radiance_routes"]
        if on_side_stream:
            shared.wait()
            return shared.output, out
        if apart:
            return mlp(x), out
        return (torch.zeros_like(out), out) if mlp is not None and self._in_op else out

    def _routed_only(self, kernels: MoeBlock) -> MoeBlock:
        if self._alone is None or self._alone.routed is not kernels.routed:
            self._alone = MoeBlock(kernels.router._replace(shared_gate=None), kernels.routed)
            self._alone.use(kernels.choices)
        return self._alone

    def _vllms_logits(self, x: Tensor) -> Tensor:
        logits, pitch = self._runner.gate(x)[0].to(x.dtype), self._kernels.router.sizes.pitch
        return torch.nn.functional.pad(logits, (0, pitch - logits.shape[1]))

    def kernels(self) -> MoeBlock:
        """Binds again if a reload has moved the weights."""
        if (addresses := addresses_of(*self._holders)) != self._addresses:
            weights = weights_of(self._runner, self._kernels.shared is not None)
            if isinstance(weights, str):
                raise RuntimeError(
                    f"{HOOK} cannot follow the new weights of {self._runner.layer_name}: {weights}"
                )
            choices, self._kernels, self._addresses = self._kernels.choices, MoeBlock(*weights), addresses
            self._kernels.use(choices)
        return self._kernels
