"""Which fusions `enabled = "auto"` wants. `benchmarks/attn_fusion.py` times them."""

from radiance_hooks.hooks.attn_quant import HOOK
from radiance_hooks.linears.inputs import NVFP4, STATIC, InputFormat
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card


def unwanted(written: InputFormat) -> str | None:
    if written == STATIC:
        return unless_forced(HOOK, "for static FP8 it measured no faster than Inductor's own fusion")
    if written == NVFP4:
        return unless_forced(
            HOOK, "its NVFP4 output has not been run on a card with NVFP4 GEMMs", may_gain=True
        )
    return why_off_on_this_card(HOOK)


def vllm_pass_unwanted() -> str | None:
    return unless_forced(HOOK, "vLLM's own pass measured slower on long prompts")
