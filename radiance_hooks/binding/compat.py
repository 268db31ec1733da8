"""How to read vLLM's layers and config, where releases or classes differ.

It is imported in the middle of vLLM's own imports, so it resolves no name until it is called.
"""

import copy
import fnmatch
from collections.abc import Callable
from typing import Any

from radiance_hooks import binding
from radiance_hooks.binding import names
from radiance_hooks.engine.drift import declared

_HOLDERS = ("quant_method", "scheme", "linear_method")  # a rotation wraps a method, and so does AutoRound


def accept_per_token(wrapped: Callable[..., Any], kernel: Any, args: Any, kwargs: Any) -> Any:
    """Before 0.35 the CUTLASS linear can unpack per-token input, and does not say so."""
    if kernel.config.activation_quant_key == names.kFp8DynamicTokenSym:
        return names.kFp8DynamicTokenSym
    return wrapped(*args, **kwargs)


def input_quant_key(linear: Any) -> Any:
    """The key of the quantised input that a linear accepts, or None."""
    if getattr(linear, "requires_unquantized_input", False):
        return None
    is_silent = binding.is_exactly(linear.quant_method, *binding.group("silent_methods"))
    if is_silent and not names.envs.VLLM_BATCH_INVARIANT:
        return getattr(linear.quant_method.fp8_linear, "input_quant_key", lambda: None)()
    # The second name is vLLM 0.29's.
    return getattr(linear, "_input_quant_key", None) or getattr(linear, "input_quant_key", None)


def forward_context(vllm_config: Any, attention_metadata: Any = None) -> Any:
    """A context manager for calling one layer. vLLM's `set_forward_context` would wait for the other replicas."""
    return names.override_forward_context(names.create_forward_context(attention_metadata, vllm_config))


def packed_gdn_switch(gdn: Any) -> str:
    """The attribute that sends a GDN layer through the packed op, which includes the gated norm."""
    return (
        "enable_fused_gdn_decode"
        if hasattr(gdn, "enable_fused_gdn_decode")
        else "enable_fused_gdn_spec_decode"
    )


def why_not_since_036(hook: str, group: str) -> str | None:
    """`binding.why_unfit`, for a part whose code in earlier releases nobody has read."""
    if binding.find("assign_replayssm_decode_planners") is None:  # new in that release
        return f"its support of {declared.groups()[group].part} begins with vLLM 0.36"
    return binding.why_unfit(hook, group)


def is_dense_mlp(module: Any) -> bool:
    """Qwen3-Next's class is Qwen2-MoE's up to 0.34, then Qwen3-MoE's."""
    return binding.is_exactly(module, "Qwen3NextMLP", "Qwen3MLP")


def is_unquantised(layer: Any) -> bool:
    """For a linear, a head or an embedding."""
    return binding.is_exactly(layer.quant_method, *binding.group("plain_linears"))


def method_of(linear: Any) -> Any:
    """What does the linear's work: its scheme, where the quantisation method has several, or else that method."""
    return getattr(linear, "scheme", None) or linear.quant_method


def kernel_of(linear: Any) -> Any:
    """The object that multiplies for a quantised linear, or None. Each method keeps it under another name.

    The layer itself is not asked, because it may hold a kernel for warm-up that is not the one that it calls.
    """
    holders = [method_of(linear), linear.quant_method]
    while holders:
        for name, held in getattr(holders.pop(0), "__dict__", {}).items():
            if name in _HOLDERS:
                holders.append(held)
            elif hasattr(held, "apply_weights") and hasattr(held, "config"):
                return held
    return None


def belongs_to_one_model(value: Any) -> bool:
    """Whether its class is among those that vLLM writes for one model and vendor, and never compiles."""
    return type(value).__module__.startswith("vllm.models.")


def is_from_vllm_or_us(value: Any) -> bool:
    """Whether its class comes from vLLM or from us, and not from a plug-in."""
    return type(value).__module__.startswith(("vllm.", "radiance_hooks."))


def bias_in_gemm(linear: Any) -> Any:
    """The bias that the layer hands to its kernel. A row-parallel linear does so on one rank only."""
    on_other_rank = hasattr(linear, "input_is_parallel") and linear.tp_rank > 0
    return None if on_other_rank or getattr(linear, "skip_bias_add", False) else getattr(linear, "bias", None)


def call_on_this_rank(linear: Any, x: Any) -> Any:
    """Calls a linear or a head as the model does, but without other ranks. It leaves the layer set up like that."""
    if hasattr(linear, "embedding_dim"):  # a head's forward pass only raises
        return linear.quant_method.apply(linear, x, bias=bias_in_gemm(linear))
    if is_transformed(linear):  # the rotation lies outside the kernel, and stays
        linear.quant_method = linear.quant_method.quant_method
    linear.reduce_results, linear.gather_output, linear.input_is_parallel = False, False, True
    result = linear(x)
    return result[0] if isinstance(result, tuple) else result


def plain_gemm(linear: Any) -> Any:
    """The `f(layer, x, weight, bias)` that an unquantised linear runs."""
    return getattr(linear.quant_method, "_gemm_impl", None) or names.dispatch_unquantized_gemm()


def is_transformed(linear: Any) -> bool:
    """Whether a rotation wraps the linear's method. It reads the unquantised input."""
    return hasattr(linear.quant_method, "quant_method")


def drafter_of(runner: Any) -> Any:
    """A model runner's drafter, or None. Each of vLLM's two runners has its own name for it."""
    return getattr(runner, "speculator", None) or getattr(runner, "drafter", None)


def why_never_drafts(speculative_config: Any) -> str | None:
    if getattr(speculative_config, "prefill_context_kv_only", False):
        return "the server only fills the drafter's cache, and frees most of its weights"
    return None


def is_compiled(model: Any) -> bool:
    """Whether torch.compile runs any part of the model. The answer is kept, since every layer asks."""
    held = vars(model)
    if "radiance_compiled" not in held:
        flags = (getattr(module, "do_not_compile", True) for module in model.modules())
        held["radiance_compiled"] = not all(flags)
    return held["radiance_compiled"]


def has_cuda_graphs(vllm_config: Any) -> bool:
    return bool(vllm_config.compilation_config.cudagraph_mode)


def verified_drafts(vllm_config: Any) -> int:
    """For each request of a step. A server that only prefills may draft without verifying."""
    return getattr(vllm_config, "num_spec_tokens_for_verification", vllm_config.num_speculative_tokens)


def decode_widths(vllm_config: Any) -> dict[int, int]:
    """The most requests of a decode step, by the tokens of each. `draft_lookup` adds a second width."""
    speculative = vllm_config.speculative_config
    widest = 1 + (speculative.num_speculative_tokens if speculative else 0)
    ask = getattr(vllm_config, "get_decode_cudagraph_query_lens", None)
    if ask is None or speculative is None or speculative.uses_dynamic_speculative_decoding():
        return {widest: vllm_config.scheduler_config.max_num_seqs}
    return ask(widest)


def largest_decode_step(vllm_config: Any) -> int:
    """In tokens, with the drafts."""
    return max(width * requests for width, requests in decode_widths(vllm_config).items())


def cache_planner(engine_core: Any) -> Any:
    """The function with which that module sizes the KV cache. The first thing that it returns is a cache config."""
    return getattr(engine_core, "plan_kv_cache", None) or engine_core.get_kv_cache_configs


def reload_by_layers(model: Any) -> None:
    """From 0.36 a reload writes into the parameters' present memory. This has it build each layer anew instead."""
    vars(model).pop("_ckpt_param_names", None)


def is_reloading(model: Any) -> bool:
    """Whether vLLM has begun a reload in the checkpoint's format, and has not finished it."""
    ask = binding.find("direct_reload_active")
    return bool(ask and ask(model)) or any(parameter.is_meta for parameter in model.parameters())


def checkpoint_weights(model: Any, model_config: Any, load_config: Any, path: str | None) -> Any:
    """The names and tensors that `reload_weights` would read from `path`, or from the model's own folder."""
    if path is not None:
        model_config = copy.copy(model_config)
        model_config.model, model_config.model_weights, model_config.revision = path, "", None
    return names.get_model_loader(load_config).get_all_weights(model_config, model)


def is_kept_in_sleep(name: str, model_config: Any) -> bool:
    """Whether a level 2 sleep keeps the parameter of this name."""
    patterns = getattr(model_config, "sleep_preserve_parameter_names", None) or ()
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def persistent_workspaces() -> list[dict[Any, Any]]:
    """The tables in which vLLM keeps the workspaces whose contents matter, such as Marlin's locks. From 0.31."""
    managers = binding.imported("workspace_manager")
    return [table for manager in managers for table in getattr(manager, "_persistent_resources", ())]


def offloads_weights(vllm_config: Any) -> bool:
    offload = vllm_config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)
