"""Repacks an INT4 or NVFP4 linear when its weights have arrived, and gives it our GEMM."""

from typing import Any

from torch import Tensor

from radiance_hooks.hooks.w4a16 import HOOK, policy
from radiance_hooks.linears import describe
from radiance_hooks.linears.attach import Declined, Repacker, attach
from radiance_hooks.linears.check import check_products
from radiance_hooks.linears.four_bit import FourBit, fields_of
from radiance_hooks.linears.race import race_gemm
from radiance_hooks.toolkit import checks, obstacles
from radiance_kernels.formats.w4a16 import UnpackableError, matrix_of
from radiance_kernels.gemm.bound import BoundGemm


def take_over(layer: Any) -> None:
    """Runs in every load, before the layer's method has touched the checkpoint's tensors."""
    linear = describe(layer)
    if not isinstance(linear, FourBit):
        return
    if not hasattr(linear.kernel, "radiance_repacker"):
        context = obstacles.context_before_loading()
        FourBitRepacker(linear.kernel, HOOK, context, policy.objection(linear, context))
    if linear.kernel.radiance_repacker.is_wanted:
        linear.kernel.radiance_repacker.shard_scales = linear.shard_scales()


class FourBitRepacker(Repacker):
    shard_scales: Tensor | None = None  # only while the layer loads

    def repack(self, layer: Any) -> None:
        linear, shard_scales, self.shard_scales = describe(layer), self.shard_scales, None
        assert isinstance(linear, FourBit)
        try:
            weights, rows = linear.pack(shard_scales)
        except UnpackableError as error:
            raise Declined(error) from error
        if self.is_serving:
            linear.store(weights)
            return
        context, dtype = self.context, self.context.model_config.dtype
        gemm = linear.GEMM(fields_of(weights), rows, dtype)
        with checks.tentatively(layer):
            linear.suit_stock()
            choices = race_gemm(HOOK, linear, gemm, context, self.stock)
        if isinstance(choices := choices or policy.why_slower(weights, rows, context), str):
            raise Declined(choices)
        gemm.checked(
            fields_of(weights),
            linear.biases,
            context.vllm_config.scheduler_config.max_num_batched_tokens,
            choices,
        )

        def with_stocks_scales(x: Tensor, bias: Tensor | None) -> Tensor:
            return BoundGemm(matrix_of(*linear.pack(None)), dtype)(x, None, bias)

        with checks.tentatively(layer):
            linear.suit_stock()
            check_products(f"the {gemm.NAME} GEMM", linear, [with_stocks_scales], self.context, self.stock)
        linear.store(weights)
        gemm.follow(linear.weights)
        attach(linear, gemm, HOOK, site=gemm.NAME)
