"""Whether the hook takes a layer."""

from typing import Any

from radiance_hooks import LoadContext, binding, families
from radiance_hooks.binding import compat
from radiance_hooks.hooks.w4a16 import HOOK
from radiance_hooks.linears import experts
from radiance_hooks.linears.four_bit import FourBit
from radiance_hooks.linears.four_bit_experts import has_16_bit_activations
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_in_this_server
from radiance_kernels.common.support import is_hopper
from radiance_kernels.formats.w4a16 import Weights, matrix_of
from radiance_kernels.moe.plans import suits_pipeline

_OBSTACLES = (
    obstacles.shared_weights,
    obstacles.batch_invariance,
    obstacles.offloading,
    obstacles.no_kernels,
)


def objection(linear: FourBit, context: LoadContext) -> str | None:
    """Why the kernel that vLLM chose is to stay."""
    if binding.is_a(linear.kernel, "FakeLinearKernel"):
        return "the layer is quantised again while it loads"
    if compat.belongs_to_one_model(linear.kernel):
        return "the model has a kernel of its own for this layer, and reads that kernel's weights directly"
    if reason := obstacles.first(context, *_OBSTACLES) or linear.why_no_gemm():
        return reason
    if context.vllm_config.kernel_config.linear_backend != "auto":
        return unless_forced(HOOK, "--linear-backend asks for a kernel by name")
    is_measured = families.is_measured_when_compiled(context)
    return why_off_in_this_server(HOOK, context.vllm_config, even_compiled=is_measured)


def why_slower(weights: Weights, rows: int, context: LoadContext) -> str | None:
    """Why stock is expected to be faster. Without a race, this goes by the times in the table of plans."""
    tokens = compat.largest_decode_step(context.vllm_config)
    if matrix_of(weights).PLANS.speed_up(rows, weights.depth, tokens) >= 1:
        return None
    return unless_forced(
        HOOK, f"stock runs the nearest measured shape faster, in steps of up to {tokens} tokens"
    )


def objection_to_experts(layer: Any, weights: str, context: LoadContext) -> str | None:
    """Why vLLM's back end is to keep these routed experts."""
    if context.vllm_config.kernel_config.moe_backend != "auto":
        return "--moe-backend asks for a kernel by name"
    if not context.model_config.hf_text_config.model_type.startswith(("qwen3", "qwen4_exp")):
        return "outside Qwen3 and its successors, a model may read the weights of vLLM's back end directly"
    if not has_16_bit_activations(layer.quant_method):
        return "stock runs its experts with quantised activations, or in one kernel with the router"
    if experts.exchanges_tokens(layer):
        return "under data or sequence parallelism, vLLM's back end also exchanges the tokens"
    reason = experts.why_not_in_place(layer, context) or experts.why_not_plain(layer)
    if reason := reason or obstacles.first(context, obstacles.lora, *_OBSTACLES):
        return reason
    sizes = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition
    if not suits_pipeline(*sizes) and is_hopper(context.vllm_config.device_config.device):
        slow = "experts of {} by {} on a rank would run on our portable kernel, which is slower than vLLM's"
        return unless_forced(HOOK, slow.format(*sizes))
    if weights == "MXFP4" and (
        reason := unless_forced(HOOK, f"its gain is not measured with {weights} experts", may_gain=True)
    ):
        return reason
    return why_off_in_this_server(HOOK, context.vllm_config)
