"""What differs between vLLM releases, where `requires` in hooks.toml cannot say it.

It is imported in the middle of vLLM's own imports, so it imports vLLM inside its functions only.
"""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

# These hand their input to the kernel untouched, but do not tell the layer what the kernel accepts.
_SILENT_METHODS = ("Fp8LinearMethod", "Fp8PerTensorOnlineLinearMethod")


def accept_per_token(wrapped: Wrapped, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
    """Before 0.35 the CUTLASS linear can unpack per-token input, and does not say so."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym

    if kernel.config.activation_quant_key == kFp8DynamicTokenSym:
        return kFp8DynamicTokenSym
    return wrapped(*args, **kwargs)


def input_quant_key(linear: Any) -> Any:
    """The key of the quantised input that a linear accepts, or None."""
    from vllm import envs

    if getattr(linear, "requires_unquantized_input", False):
        return None
    if type(linear.quant_method).__name__ in _SILENT_METHODS and not envs.VLLM_BATCH_INVARIANT:
        return getattr(linear.quant_method.fp8_linear, "input_quant_key", lambda: None)()
    return getattr(linear, "_input_quant_key", None) or getattr(
        linear, "input_quant_key", None
    )  # 0.29's name


def packed_gdn_switch(gdn: Any) -> str:
    """The attribute that sends a GDN layer through the packed op, which includes the gated norm."""
    return (
        "enable_fused_gdn_decode"
        if hasattr(gdn, "enable_fused_gdn_decode")
        else "enable_fused_gdn_spec_decode"
    )


def is_dense_mlp(module: Any) -> bool:
    """The class is Qwen2-MoE's up to 0.34, then Qwen3-MoE's."""
    from vllm.model_executor.models import qwen3_next

    return type(module) is qwen3_next.Qwen3NextMLP


def method_of(linear: Any) -> Any:
    """What does the linear's work: its scheme, where the quantisation method has several, or else that method."""
    return getattr(linear, "scheme", None) or linear.quant_method


def kernel_of(linear: Any, kind: type | tuple[type, ...], *further_holders: str) -> Any:
    """The linear's kernel, if it is of this class. Each scheme keeps it under another name, and some nest."""
    holders = [linear]
    while holders:
        held = getattr(holders.pop(), "__dict__", {})
        if kernel := next((value for value in held.values() if isinstance(value, kind)), None):
            return kernel
        holders += filter(None, map(held.get, ("quant_method", "scheme", *further_holders)))
    return None


def plain_gemm(linear: Any) -> Any:
    """The `f(layer, x, weight, bias)` that an unquantised linear runs."""
    from vllm.model_executor.layers.utils import dispatch_unquantized_gemm

    return getattr(linear.quant_method, "_gemm_impl", None) or dispatch_unquantized_gemm()


def is_transformed(linear: Any) -> bool:
    """Whether a rotation wraps the linear's method. It reads the unquantised input."""
    return hasattr(linear.quant_method, "quant_method")


def drafter_of(runner: Any) -> Any:
    """A model runner's drafter, or None. Each of vLLM's two runners has its own name for it."""
    return getattr(runner, "speculator", None) or getattr(runner, "drafter", None)


def is_compiled(model: Any) -> bool:
    """Whether torch.compile runs any part of the model. The answer is kept, since every layer asks."""
    held = vars(model)
    if "radiance_compiled" not in held:
        flags = (getattr(module, "do_not_compile", True) for module in model.modules())
        held["radiance_compiled"] = not all(flags)
    return held["radiance_compiled"]


def has_cuda_graphs(vllm_config: Any) -> bool:
    return bool(vllm_config.compilation_config.cudagraph_mode)


def largest_decode_step(vllm_config: Any) -> int:
    """In tokens, with the drafts."""
    drafts = vllm_config.speculative_config.num_speculative_tokens if vllm_config.speculative_config else 0
    return vllm_config.scheduler_config.max_num_seqs * (1 + drafts)


def offloads_weights(vllm_config: Any) -> bool:
    offload = vllm_config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)
