"""Gives an MXFP4 linear its back end when its weights have arrived."""

from typing import Any

import torch

from radiance_hooks import LoadContext, skipped
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK, backends, policy
from radiance_hooks.linears.attach import Declined, Repacker, attach
from radiance_hooks.linears.check import check_gemm
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_TOKEN
from radiance_hooks.linears.mxfp4 import PARAMETERS, Mxfp4, Mxfp4Gemm, checked_gemm
from radiance_hooks.linears.race import race_gemm
from radiance_kernels.formats import mxfp4


class Mxfp4Repacker(Repacker):
    def __init__(self, kernel: Any, context: LoadContext) -> None:
        super().__init__(kernel, HOOK, context, policy.objection(kernel, context))
        self.why_portable: str | None = None

    def repack(self, layer: Any) -> None:
        linear = Mxfp4(layer, self.kernel)
        stored = mxfp4.Weights(layer.weight.data, layer.weight_scale.data.view(torch.uint8))
        is_dummy = not self.is_serving and self.context.vllm_config.load_config.load_format == "dummy"
        if is_dummy:  # before 0.33 its scales are whatever the memory held, and must not choose the back end
            _round_in_place(stored)
        if (backend := linear.backend) is None:
            settings = policy.option_backend(), policy.is_humming_fp8(self.kernel)
            tokens = compat.largest_decode_step(self.context.vllm_config)
            backend, self.why_portable = backends.choose(*settings, stored, tokens)
        elif backend == "hopper" and (reason := _round_in_place(stored)):
            advice = "Start the server on these weights to keep them exact"
            skipped(HOOK, f"a reload has rounded {layer.prefix}, as Humming does: {reason}. {advice}")
        weights: Any = mxfp4.pack(*stored[:2]) if backend == "hopper" else stored[:2]
        gemm = None
        if backend != "humming" and not self.is_serving:
            gemm = self._proven_gemm(linear, weights, len(stored.codes))
            backend = "humming" if gemm is None else backend
        if backend == "hopper":
            for name, tensor in zip(PARAMETERS, weights, strict=True):
                names.replace_parameter(layer, name, tensor)
        elif backend == "portable":
            layer.weight_scale.data = stored.exponents
        else:
            self.stock(layer)
        pads_input = backend == "humming" and stored.depth % 128
        key = None if pads_input or compat.is_transformed(layer) else PER_TOKEN.key
        self.kernel.radiance_input_key = key
        # vLLM chooses its all-reduce by this key. Ranks would then disagree if this hook failed on one of them.
        if self.context.vllm_config.parallel_config.tensor_parallel_size == 1:
            layer._input_quant_key, self.kernel.input_quant_key = key, lambda: key
        if not self.is_serving:
            self.kernel.radiance_backend = backend
            attach(linear, gemm, HOOK, site=backend)
            self.finish(linear)

    def _proven_gemm(self, linear: Mxfp4, weights: Any, rows: int) -> Gemm | None:
        """None if Humming has won the race, and keeps the weights exact."""
        entrant = Mxfp4Gemm(weights, rows, self.context.model_config.dtype)
        choices = race_gemm(HOOK, linear, entrant, self.context, self.stock)
        if isinstance(choices, str):
            if not policy.is_humming_fp8(self.kernel):
                raise Declined(choices)
            if policy.option_backend() == "auto" and self.why_portable is None:
                return None
        gemm = checked_gemm(
            weights, rows, linear.biases, self.context, None if isinstance(choices, str) else choices
        )
        check_gemm(linear, gemm, weights, self.context, self.stock)
        return gemm


def _round_in_place(stored: mxfp4.Weights) -> str | None:
    """Makes the weights fit the Hopper layout. Returns why they did not, if so."""
    if reason := mxfp4.unfoldable(stored.codes, stored.exponents):
        for part, rounded in zip(stored[:2], mxfp4.rounded_to_span(*stored[:2]), strict=True):
            part.copy_(rounded)
    return reason
