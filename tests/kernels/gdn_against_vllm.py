"""Run by test_gdn.py in a process of its own, where vLLM can be imported with Triton on."""

import copy
import json

import torch
from test_gdn import assert_agree, step

from radiance_kernels import gdn_decode


def with_vllm(out, qkv, b, a, parameters, cache, requests):
    from vllm.model_executor.layers.mamba.ops import causal_conv1d
    from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
        fused_sigmoid_gating_delta_rule_update as update,
    )

    slots, starts, accepted = requests
    varlen = {"num_accepted_tokens": accepted, "query_start_loc": starts, "max_query_len": slots.shape[1]}
    mixed = causal_conv1d.causal_conv1d_update(
        qkv.clone(),
        cache.history,
        parameters.taps,
        None,
        "silu",
        slots[:, 0],
        **varlen if accepted is not None else {},
    )
    values, dim = out.shape[1:]
    keys = (qkv.shape[1] // dim - values) // 2
    q, k, v = mixed.view(1, len(qkv), -1, dim).split([keys, keys, values], 2)
    starts = torch.arange(len(qkv) + 1, device=qkv.device).int() if starts is None else starts
    where = {"cu_seqlens": starts, "ssm_state_indices": slots, "num_accepted_tokens": accepted}
    result, _ = update(
        *(parameters.a_log, a, b, parameters.dt_bias, q, k, v),
        initial_state=cache.states,
        use_qk_l2norm_in_kernel=True,
        **where,
    )
    out.copy_(result[0])


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        from radiance_hooks.testing import interpreter

        interpreter.install()
    agreed = []
    for lengths, most in ([1, 1, 1], None), ([3, 1, 2, None], 3):
        ours = step(device, lengths, most)
        theirs = copy.deepcopy(ours)
        gdn_decode(*ours)
        with_vllm(*theirs)
        assert_agree(
            ours, theirs, 0.02
        )  # vLLM rounds each product of the convolution to 16 bits, and we do not
        agreed.append(most)
    print(json.dumps(agreed))
