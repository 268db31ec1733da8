"""The weights of routed experts, as vLLM's back ends leave them."""

from types import SimpleNamespace

import torch

from radiance_hooks.linears import experts


def test_hoppers_default_for_bf16_is_read_as_vllm_repacks_it():
    """No server on the CPU has this back end, and the check at load would share a wrong idea of its layout."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    gate, up, down = torch.randn(3, 2, 128, 128, dtype=torch.bfloat16)
    config = SimpleNamespace(
        activation=MoEActivation.SILU,
        is_act_and_mul=True,
        has_bias=False,
        intermediate_size_per_partition=128,
        intermediate_size_per_partition_unpadded=128,
    )
    back_end = unquantized.UnquantizedMoeBackend.FLASHINFER_CUTEDSL
    [kind] = unquantized.backend_to_kernel_cls(back_end)
    w13, w2 = unquantized.convert_to_unquantized_kernel_format(
        back_end, config, torch.cat([gate, up], 1), down
    )
    method = SimpleNamespace(moe_kernel=SimpleNamespace(fused_experts=object.__new__(kind)))
    layer = SimpleNamespace(quant_method=method, moe_config=config, w13_weight=w13, w2_weight=w2)

    read = experts.routed_experts(layer).dense(1)
    assert not torch.equal(w13[:, :128], gate)
    torch.testing.assert_close(read, (gate[1].double(), up[1].double(), down[1].double()), rtol=0, atol=0)
