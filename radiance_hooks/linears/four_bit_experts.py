"""Routed experts in INT4, NVFP4 and MXFP4: how each of vLLM's methods holds them, and where our layout goes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radiance_hooks import binding
from radiance_hooks.binding import names
from radiance_kernels.formats import mxfp4, w4a16
from radiance_kernels.formats.w4a16.layout import join_nibbles, split_nibbles
from radiance_kernels.formats.w4a16.packing import MXFP4_BINADES
from radiance_kernels.moe.four_bit import FourBitExperts, pack_experts

_STEMS = "w13_", "w2_"  # gate and up, and down
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibbles of a word that hold eight outputs in turn
_SIXTEEN_BIT_BACK_ENDS = "MARLIN", "HUMMING", "FLASHINFER_CUTLASS_MXFP4_BF16"


class Storage(NamedTuple):
    """How one quantisation method stores its experts. Parameter names omit the prefix `w13_` or `w2_`."""

    format: str
    pack: Callable[..., w4a16.Weights]
    loaded: tuple[str, ...]  # the parameters that the checkpoint fills
    by_row: Callable[..., list[Tensor]] = lambda *parts: [*parts]  # makes the arguments of `pack` from them

    @property
    def parameter_names(self) -> tuple[str, str, str | None, str | None]:
        """The names of the parameters that hold the fields of `Weights`."""
        codes, scales, *others = self.loaded
        if self.format == "INT4":
            return codes, scales, next(iter(others), None), None
        return codes, scales, None, "weight_row_scale"

    def packed(self, layer: Any) -> FourBitExperts:
        """From the checkpoint's tensors. Raises `UnpackableError`."""
        gate_up, down = ([getattr(layer, stem + name).data for name in self.loaded] for stem in _STEMS)
        return pack_experts(self.pack, gate_up, down, layer.moe_config.in_dtype, self.by_row)

    def store(self, layer: Any, experts: FourBitExperts) -> None:
        """vLLM puts each tensor into the storage of the one that it replaces, so there is one copy."""
        for stem, weights in zip(_STEMS, (experts.gate_up, experts.down), strict=True):
            for name, tensor in zip(self.parameter_names, weights, strict=True):
                if name is not None:
                    names.replace_parameter(layer, stem + name, tensor)

    def stored(self, layer: Any) -> FourBitExperts:
        gate_up, down = (
            w4a16.Weights._make(name and getattr(layer, stem + name).data for name in self.parameter_names)
            for stem in _STEMS
        )
        return FourBitExperts(gate_up, down, layer.moe_config.in_dtype)


def storage_of(method: Any) -> Storage | None:
    """None for a method that is not 4-bit, or that we do not know."""
    is_one = functools.partial(binding.is_exactly, method)
    if is_one("AutoGPTQMoEMethod") and method.quant_config.weight_bits == 4:  # vLLM takes only symmetric ones
        return Storage("INT4", w4a16.pack_int4, ("qweight", "scales"), _from_gptq)
    if is_one("AutoAWQMoEMethod") and method.quant_config.zero_point:
        return Storage("INT4", w4a16.pack_int4, ("qweight", "scales", "qzeros"), _from_awq)
    if is_one("CompressedTensorsWNA16MoEMethod") and method.num_bits == 4 and method.input_quant is None:
        zeros = () if method.symmetric else ("weight_zero_point",)
        return Storage("INT4", w4a16.pack_int4, ("weight_packed", "weight_scale", *zeros))
    if is_one("ModelOptNvFp4FusedMoE"):
        return Storage("NVFP4", w4a16.pack_nvfp4, ("weight", "weight_scale", "weight_scale_2"), _from_nvfp4)
    if is_one("CompressedTensorsW4A4Nvfp4MoEMethod"):
        loaded = "weight_packed", "weight_scale", "weight_global_scale"
        return Storage("NVFP4", w4a16.pack_nvfp4, loaded, _from_nvfp4_with_divisors)
    if is_one("CompressedTensorsW4A4Mxfp4MoEMethod", "PackedMxfp4MoEMethod"):
        return Storage("MXFP4", _pack_mxfp4, ("weight_packed", "weight_scale"))
    return None


def has_16_bit_activations(method: Any) -> bool:
    """Whether stock runs the experts that way, after a router of its own."""
    back_end = getattr(method, "nvfp4_backend", None) or getattr(method, "mxfp4_backend", None)
    if back_end is not None and back_end.name not in _SIXTEEN_BIT_BACK_ENDS:
        return False
    is_on_humming = getattr(getattr(method, "mxfp4_backend", None), "name", None) == "HUMMING"
    if is_on_humming and getattr(method, "activation_key", None):
        return False
    return not (getattr(method, "use_cutlass_mxfp4", False) or method.is_monolithic)


def _pack_mxfp4(codes: Tensor, exponents: Tensor) -> w4a16.Weights:
    """A reload must take any weights. What this rounds is smaller than the error of a float32 sum."""
    return w4a16.pack_mxfp4(*mxfp4.rounded_to_span(codes, exponents, MXFP4_BINADES))


def _from_gptq(codes: Tensor, scales: Tensor) -> list[Tensor]:
    return [codes.mT, scales.mT]


def _from_awq(codes: Tensor, scales: Tensor, zeros: Tensor) -> list[Tensor]:
    """AWQ packs eight outputs into a word."""

    def in_order(words: Tensor) -> Tensor:
        return split_nibbles(words.flatten(0, 1)).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)

    def by_output(words: Tensor) -> Tensor:
        nibbles = in_order(words).unflatten(0, words.shape[:2]).mT.flatten(0, 1)
        return join_nibbles(nibbles).view(torch.int32).unflatten(0, (len(words), -1))

    zero_words = join_nibbles(in_order(zeros)).view(torch.int32).view(zeros.shape)
    return [by_output(codes), scales.mT, zero_words.mT]


def _from_nvfp4(codes: Tensor, scales: Tensor, multipliers: Tensor) -> list[Tensor]:
    """Gate and up each keep their own global scale."""
    by_projection = multipliers.view(len(codes), -1)
    return [codes, scales, by_projection.repeat_interleave(codes.shape[1] // by_projection.shape[1], 1)]


def _from_nvfp4_with_divisors(codes: Tensor, scales: Tensor, divisors: Tensor) -> list[Tensor]:
    return _from_nvfp4(codes, scales, 1 / divisors)
