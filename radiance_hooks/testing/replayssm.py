"""vLLM's own kernels for ReplaySSM, with the arguments of `gdn_replay`, for tests and benchmarks."""

from torch import Tensor

from radiance_kernels import gdn


def step_with_vllm(
    out: Tensor,
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    parameters: gdn.Parameters,
    cache: gdn.Cache,
    rings: gdn.Rings,
    requests: gdn.Replayed,
) -> None:
    """The convolution overwrites `qkv`."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent_gated_delta_rule_replayssm

    (slots, cursors, starts, accepted, _), scale = requests, out.shape[2] ** -0.5
    convolution = qkv, cache.history, parameters.taps, None, "silu", slots
    rest = a, b, parameters.a_log, parameters.dt_bias
    if isinstance(cursors, gdn.Plain):
        where = out[:, None], slots, cursors.held, cursors.flushes, True
        mixed = causal_conv1d_update(*convolution)
        fused_recurrent_gated_delta_rule_replayssm(mixed, *rest, scale, cache.states, *rings, *where)
        return
    longest = {"max_query_len": cursors.tokens}
    mixed = causal_conv1d_update(
        *convolution, num_accepted_tokens=accepted, query_start_loc=starts, **longest
    )
    sizes = {"logical_window": cursors.window, "scale": scale, **longest}
    gdn_replayssm_verify(mixed, *rest, cache.states, *rings, *cursors[:2], slots, starts, out, **sizes)
