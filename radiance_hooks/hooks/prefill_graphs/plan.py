"""The post-load step. It returns why the model stays as it is, or sets it up."""

from collections.abc import Callable
from typing import Any

import radiance_hooks
from radiance_hooks import KernelError, LoadContext, families
from radiance_hooks.binding import compat, names
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.prefill_graphs import HOOK, rates, sizes
from radiance_hooks.hooks.prefill_graphs.captures import FurtherGraphs
from radiance_hooks.hooks.prefill_graphs.check import check_step
from radiance_hooks.hooks.prefill_graphs.steps import Graphs
from radiance_hooks.toolkit import gdn, graphs, obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card

# The largest graphs that hold the GDN layers. A longer prompt gains if FlashInfer splits it among more of the
# card. Without FlashInfer's kernel, every prompt runs token by token.
_MOST_CHUNKED, _MOST_UNCHUNKED = 4096, 128


def take_over(model: Any, context: LoadContext) -> str | None:
    layers = families.decoder_layers(model)
    gdns = [module for module in model.modules() if isinstance(module, names.QwenGatedDeltaNetAttention)]
    if context.is_draft:
        return Unconcerned("the drafter keeps vLLM's graphs")
    if not layers or not gdns:
        return "the model has no gated delta net layers of a family that we know"
    if reason := _obstacle(context) or why_off_on_this_card(HOOK):
        return reason
    family = families.family_of(layers[0])
    if not getattr(family, "has_measured_prefills", False) and (
        reason := unless_forced(HOOK, "its gain is not measured in this family", may_gain=True)
    ):
        return reason
    chunked = _chunked_kernel(gdns[0])
    unbroken = _MOST_UNCHUNKED if chunked is None else _MOST_CHUNKED
    if reason := _why_breaks_stay(gdns[0], chunked, context):
        radiance_hooks.skipped(HOOK, f"the graphs still break at GDN layers: {reason}", partly=True)
        unbroken = 0
    config = context.vllm_config
    further = _further_graphs(layers, context)
    if not further and not unbroken:
        return "there is neither a graph to add nor a break to remove"
    if unbroken:
        check_step(gdns[0], chunked, context)
    config.compilation_config.radiance_graphs = Graphs(config, further, unbroken, chunked)
    return None


def _obstacle(context: LoadContext) -> str | None:
    config = context.vllm_config
    parallel, mode = config.parallel_config, config.compilation_config.cudagraph_mode
    if compat.is_compiled(context.model):
        return "the model is compiled. For longer prefill graphs, set vLLM's max_prefill_cudagraph_capture_tokens"
    if mode.mixed_mode().name == "FULL":
        return "cudagraph_mode is FULL"
    if not mode.has_piecewise_cudagraphs() and (
        reason := unless_forced(HOOK, "prefills have no CUDA graphs")
    ):
        return reason
    ranks = parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
    if ranks * parallel.pipeline_parallel_size > 1 or parallel.use_ubatching or parallel.enable_eplb:
        return "it does not support pipeline or context parallelism, micro-batching or expert load balancing"
    if parallel.data_parallel_size > 1 and (
        reason := unless_forced(HOOK, "its gain is not measured under data parallelism", may_gain=True)
    ):
        return reason
    if config.speculative_config is not None and config.speculative_config.enable_adaptive_verification:
        return "under adaptive verification, the host does not know the requests' lengths"
    return obstacles.first(context, obstacles.lora, obstacles.offloading, obstacles.batch_invariance)


def _chunked_kernel(layer: Any) -> Callable[..., object] | None:
    if layer.gdn_prefill_backend != "flashinfer":
        return None
    try:
        from flashinfer.gdn_prefill import chunk_gated_delta_rule
    except ImportError as error:
        raise KernelError(f"FlashInfer's GDN kernel does not import: {error}") from error
    return chunk_gated_delta_rule


def _why_breaks_stay(layer: Any, chunked: object, context: LoadContext) -> str | None:
    if not radiance_hooks.options(HOOK)["capture_gdn"]:
        return "the option capture_gdn is off"
    if getattr(context.vllm_config.speculative_config, "method", None) == "draft_model":
        return "a draft model may have GDN layers of its own"
    if context.vllm_config.parallel_config.data_parallel_size > 1:
        return "an idle data-parallel rank replays them without a step of its own"
    if getattr(context.model_config.hf_text_config, "ple_layer_ids", None):
        return "the layers of its n-gram embedding break them anyway"
    if reason := gdn.why_no_kernels(HOOK, layer, context):
        return reason
    if chunked is not None and names.current_platform.is_device_capability(90):
        return None
    return unless_forced(
        HOOK, "its gain is measured with FlashInfer's GDN kernel for Hopper only", may_gain=True
    )


def _further_graphs(layers: list[Any], context: LoadContext) -> FurtherGraphs | None:
    config = context.vllm_config
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if not compilation.cudagraph_mode.has_piecewise_cudagraphs():
        return None
    if graphs.sizes_are_chosen(compilation):
        radiance_hooks.skipped(HOOK, "it adds no graphs, because their sizes are set", partly=True)
        return None
    largest_step = min(
        scheduler.max_num_batched_tokens, scheduler.max_num_seqs * config.model_config.max_model_len
    )
    return FurtherGraphs(
        sizes.estimate_gpu_time(layers, rates.of_this_card(context)), min(sizes.MOST_TOKENS, largest_step)
    )
