"""What the hooks know of each model family's decoder layer. A family is one module, and a row in `FAMILIES`."""

from typing import Any

from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat
from radiance_hooks.families import dflash, flash_next, llama, qwen3, qwen3_5
from radiance_hooks.families.base import Family

FAMILIES = qwen3_5.FAMILY, dflash.FAMILY, flash_next.FAMILY, qwen3.FAMILY, llama.FAMILY


def family_of(layer: Any) -> Family | str:
    """The family of a decoder layer, or why we do not know it. A subclass may do more than the class that we know."""
    for family in FAMILIES:
        if binding.is_exactly(layer, *binding.group(family.layers)):
            return family.why_unfit(layer) or family
    return f"{type(layer).__module__}.{type(layer).__name__} is not a decoder layer that this hook knows"


def decoder_layers(model: Any) -> list[Any]:
    """Those of the known families."""
    return [
        part
        for part in model.modules()
        if isinstance(part, DecoderLayer) and isinstance(family_of(part), Family)
    ]


def is_measured_when_compiled(context: LoadContext) -> bool:
    """Not under tensor parallelism, where vLLM's compiler fuses the all-reduce with the norm that we replace."""
    if context.is_draft or context.vllm_config.parallel_config.tensor_parallel_size > 1:
        return False
    return any(
        context.model_config.hf_config.model_type in family.measured_when_compiled
        and not compat.why_not_since_036("fused_quant", family.layers)
        for family in FAMILIES
    )


class _AnyFamily(type):
    def __instancecheck__(cls, module: object) -> bool:
        return any(binding.is_a(module, *binding.group(family.layers)) for family in FAMILIES)


class DecoderLayer(metaclass=_AnyFamily):
    """As the `layer` of a post-load step, it stands for the decoder layers of all families."""
