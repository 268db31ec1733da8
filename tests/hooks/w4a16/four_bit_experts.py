"""Loads vLLM's routed experts from packed matrices, under the hook, and prints what became of each layer as JSON."""

import itertools
import json
import sys
import types
from unittest.mock import patch

import four_bit_layers as linears  # first, since it installs the hooks
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

import radiance_hooks
from radiance_hooks.hooks.w4a16.check import verify_experts
from radiance_hooks.hooks.w4a16.plan import report_experts
from radiance_hooks.testing import four_bit, layouts, quantise
from radiance_hooks.testing.moe_blocks import random_block
from radiance_hooks.toolkit import checks
from radiance_kernels.moe import ChosenExperts

EXPERTS, TOP_K, HIDDEN, DTYPE = 3, 2, 256, linears.DTYPE
NUMBERS = itertools.count()


def as_on_a_card(method, config, pack):
    """Without Marlin, vLLM would give these formats another method."""
    config.get_quant_method = lambda layer, prefix: method(config, layer.moe_config)
    return config, pack


def compressed(format, weights, pack):
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return get_quantization_config("compressed-tensors").from_config(
        {"format": format, "config_groups": groups}
    ), pack


def compressed_int4():
    def pack(weight):
        parts = four_bit.pack_awq(weight, None)
        scheme = four_bit.QuantizationScheme(targets=["Linear"], weights=layouts.AWQ_WEIGHTS)
        parts["weight_scale"] = parts["weight_scale"].to(DTYPE)
        return parts, four_bit.PackedQuantizationCompressor.decompress(parts, scheme)["weight"]

    return compressed("pack-quantized", layouts.AWQ_WEIGHTS, pack)


def mxfp4():
    def pack(weight):
        parts = quantise.quantise_mxfp4(weight)
        return parts, quantise.dequantise_mxfp4(parts["weight_packed"], parts["weight_scale"])

    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "scale_dtype": "torch.uint8",
    }
    return compressed("mxfp4-pack-quantized", weights, pack)


def load(config, pack, width=128, **options):
    """Returns the layer, and the gate, up and down matrices that each expert's tensors stand for."""
    options |= {"params_dtype": DTYPE, "quant_config": config, "prefix": f"layers.{next(NUMBERS)}"}
    layer = FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, width, **options).routed_experts
    generator, exact = torch.Generator().manual_seed(0), {}
    for expert, shard in itertools.product(range(EXPERTS), ("w1", "w3", "w2")):
        shape, stem = ((HIDDEN, width), "w2_") if shard == "w2" else ((width, HIDDEN), "w13_")
        parts, matrix = pack(torch.randn(shape, generator=generator) * (1 + expert + (shard == "w3")) / 32)
        exact.setdefault(expert, []).append(matrix.double())
        for name, tensor in parts.items():
            parameter = getattr(layer, stem + name)
            parameter.weight_loader(parameter, tensor, stem + name, shard, expert)
    return layer, exact


def error_of(layer, exact):
    x = torch.randn(3, HIDDEN, generator=torch.Generator().manual_seed(1)).to(DTYPE)
    ids, weights = torch.tensor([[0, 1], [2, 0], [1, 2]]).int(), torch.tensor([[0.7, 0.3]] * 3)
    expected = torch.zeros(3, HIDDEN, dtype=torch.float64)
    for token, rank in itertools.product(range(3), range(TOP_K)):
        (gate, up, down), row = exact[int(ids[token, rank])], x[token].double()
        expected[token] += weights[token, rank] * (down @ (torch.nn.functional.silu(gate @ row) * (up @ row)))
    return float((layer.forward_modular(x, weights, ids) - expected).norm() / expected.norm())


def outcome(config, pack, runs=True, **options):
    checks._verdicts.clear()
    layer, exact = load(config, pack, **options)
    before, calls = linears.size_of(layer), sum(radiance_hooks.status()["w4a16"].calls.values())
    layer.quant_method.process_weights_after_loading(layer)
    try:
        found = {"reason": report_experts(layer, types.SimpleNamespace(model=layer))}
    except radiance_hooks.KernelError as error:
        found = {"failure": str(error)}
    found["error"] = error_of(layer, exact) if runs else None
    fired = sum(radiance_hooks.status()["w4a16"].calls.values()) - calls
    return found | {"fired": fired, "added_bytes": linears.size_of(layer) - before}


def last_checked(count):
    """vLLM makes the model's type torch's default while it loads."""
    kernels, seen = ChosenExperts(random_block("cpu", "int4", count, 2, 64, 64).routed, 2), []
    kernels.token_buckets, run = (1, 4), ChosenExperts.__call__

    def watched(kernels, x, ids, weights):
        seen.append(int(ids.max()))
        return run(kernels, x, ids, weights)

    with set_default_torch_dtype(torch.bfloat16), patch.object(ChosenExperts, "__call__", watched):
        verify_experts("INT4", kernels)
    return max(seen)


def outcomes(config):
    def gptq(group=128):
        return as_on_a_card(auto_gptq.AutoGPTQMoEMethod, *linears.gptq(group))

    found = {f"gptq {group}": outcome(*gptq(group)) for group in (32, 128)}
    found["awq"] = outcome(*as_on_a_card(auto_awq.AutoAWQMoEMethod, *linears.awq()))
    found |= {"zero points": outcome(*compressed_int4()), "mxfp4": outcome(*mxfp4())}
    found |= {producer: outcome(*linears.nvfp4(producer)) for producer in ("modelopt", "compressed-tensors")}
    found["narrow"] = outcome(*gptq(32), width=96)
    found["negative"] = outcome(*linears.nvfp4("modelopt", sign=-1))
    found["gelu"] = outcome(*gptq(), runs=False, activation="gelu")
    with patch.object(
        ChosenExperts, "__call__", linears.five_percent_off(ChosenExperts.__call__, lambda out, _: out)
    ):
        found["wrong kernel"] = outcome(*gptq())
    with patch.object(radiance_hooks, "enabled", lambda hook: "auto"):
        found["auto"] = outcome(*gptq())
        with patch("radiance_hooks.hooks.w4a16.policy.is_hopper", lambda device: True):
            found["portable"] = outcome(*gptq(32), width=64)
    found["portable, switched on"] = outcome(*gptq(32), width=64)
    with patch.object(config.kernel_config, "moe_backend", "triton"):
        found["named"] = outcome(*gptq())
    with patch.object(config.model_config, "hf_text_config", types.SimpleNamespace(model_type="minimax_m3")):
        found["other family"] = outcome(*gptq())
    return found | {"512 experts": last_checked(512)}


if __name__ == "__main__":
    import radiance_hooks.testing.cpu.worker

    vllm_config = EngineArgs(sys.argv[2], dtype="half", enforce_eager=True).create_engine_config()
    with set_current_vllm_config(vllm_config), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{sys.argv[1]}", 0, "gloo")
        initialize_model_parallel()
        print("\n" + json.dumps(outcomes(vllm_config)))
