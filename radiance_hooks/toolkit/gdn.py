"""One of vLLM's gated delta net (GDN) layers, as our GDN kernels take it."""

from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat, names
from radiance_hooks.toolkit import obstacles
from radiance_kernels.gdn import MOST_TOKENS, Cache, Parameters


def why_no_kernels(gdn: Any, context: LoadContext) -> str | None:
    if gdn.use_replayssm:
        return "ReplaySSM keeps the state in another form"
    if reason := obstacles.first(context, obstacles.batch_invariance, obstacles.offloading):
        return reason
    if compat.verified_drafts(context.vllm_config) >= MOST_TOKENS:
        return f"there are more than {MOST_TOKENS - 1} drafts"
    if gdn.head_k_dim != gdn.head_v_dim or gdn.head_k_dim not in (16, 32, 64, 128):
        return "its key and value heads do not share a size of 16, 32, 64 or 128"
    if gdn.conv1d.bias is not None or gdn.activation not in ("silu", "swish") or gdn.beta_scale != 1:
        return "its convolution or its gates are not the usual ones"
    if gdn.get_state_dtype()[0] != context.model_config.dtype:
        return "the convolution's cache has another type than the activations"
    return obstacles.no_kernels(context)


def parameters_and_cache(gdn: Any) -> tuple[Parameters, Cache]:
    history, states = gdn.kv_cache[:2]
    return (
        Parameters(gdn.conv1d.weight.flatten(1), gdn.A_log, gdn.dt_bias),
        Cache(history if names.is_conv_state_dim_first() else history.transpose(1, 2), states),
    )
