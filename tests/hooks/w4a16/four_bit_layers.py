"""Loads single vLLM linears from packed shards, under the hook, and prints what became of each as JSON."""

import importlib
import json
import os
import sys
import types

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme

import radiance_hooks

radiance_hooks.install()

from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.distributed import init_distributed_environment, initialize_model_parallel  # noqa: E402
from vllm.model_executor.layers.linear import MergedColumnParallelLinear  # noqa: E402
from vllm.model_executor.layers.quantization import auto_awq, get_quantization_config  # noqa: E402
from vllm.model_executor.layers.quantization.utils import quant_utils  # noqa: E402
from vllm.scalar_type import scalar_types  # noqa: E402

from radiance_hooks.hooks.w4a16 import policy  # noqa: E402
from radiance_hooks.hooks.w4a16.plan import prepare  # noqa: E402
from radiance_hooks.testing import four_bit, interpreter  # noqa: E402
from radiance_hooks.testing.cpu import four_bit as stock_kernels  # noqa: E402
from radiance_hooks.toolkit import checks  # noqa: E402
from radiance_kernels.formats.w4a16 import Int4  # noqa: E402
from radiance_kernels.gemm.portable import Portable  # noqa: E402

SHARDS, DTYPE = [64, 32], torch.float16


def gptq(group, bits=4):
    kind = scalar_types.uint4b8 if bits == 4 else scalar_types.uint8b128

    def pack(weight):
        exact, codes, scales, _ = quant_utils.quantize_weights(weight.T.to(DTYPE), kind, group)
        return {"qweight": quant_utils.gptq_pack(codes, bits, *codes.shape), "scales": scales}, exact.T

    settings = {"bits": bits, "group_size": group, "sym": True, "desc_act": False}
    config = get_quantization_config("gptq").from_config(settings)
    config.modules_in_block_to_quantize = ["proj"]
    return config, pack


def awq():
    """AutoAWQ's own packing. vLLM takes this method on a GPU."""

    def pack(weight):
        exact, codes, scales, zeros = quant_utils.quantize_weights(
            weight.T.to(DTYPE), scalar_types.uint4, 64, zero_points=True
        )
        packed = {"qweight": codes, "qzeros": zeros}
        return {k: quant_utils.awq_pack(v, 4, *v.shape) for k, v in packed.items()} | {
            "scales": scales
        }, exact.T

    config = get_quantization_config("awq").from_config({"bits": 4, "group_size": 64, "zero_point": True})
    config.get_quant_method = lambda layer, prefix: auto_awq.AutoAWQMarlinLinearMethod(config)
    return config, pack


def auto_round(packing, group, pack):
    settings = {"bits": 4, "group_size": group, "sym": packing == "auto_gptq", "data_type": "int"}
    settings["packing_format"] = f"auto_round:{packing}"
    return get_quantization_config("inc").from_config(settings), pack


def nvfp4(producer, sign=1):
    """Each shard has a global scale of its own, and the checkpoint asks for 4-bit activations."""

    def pack(weight):
        parts = four_bit.pack_nvfp4_with_input_scale(weight, weight.abs().max())
        scales = parts["weight_scale"].float() * sign
        values = unpack_fp4_from_uint8(parts["weight"], *weight.shape).double()
        exact = values * scales.repeat_interleave(16, 1) * parts["weight_scale_2"]
        parts["weight_scale"] = scales.to(torch.float8_e4m3fn)
        if producer == "compressed-tensors":
            parts["weight_packed"] = parts.pop("weight")
            parts["weight_global_scale"] = 1 / parts.pop("weight_scale_2")
            parts["input_global_scale"] = 1 / parts.pop("input_scale")
        return parts, exact

    if producer == "modelopt":
        return get_quantization_config("modelopt_fp4").from_config({"quant_algo": "NVFP4"}), pack
    scheme = preset_name_to_scheme("NVFP4", ["Linear"]).model_dump(mode="json", exclude_none=True)
    settings = {"format": "nvfp4-pack-quantized", "config_groups": {"all": scheme}}
    return get_quantization_config(producer).from_config(settings), pack


def load(config, pack, depth):
    """Returns the layer and the matrix that its shards stand for."""
    layer = MergedColumnParallelLinear(depth, SHARDS, params_dtype=DTYPE, quant_config=config, prefix="proj")
    generator, exact = torch.Generator().manual_seed(0), []
    layer.bias.data.normal_(generator=generator)
    for shard, rows in enumerate(SHARDS):
        parts, matrix = pack(torch.randn(rows, depth, generator=generator) * (1 + shard) / 16)
        exact.append(matrix.double())
        for name, tensor in parts.items():
            getattr(layer, name).weight_loader(getattr(layer, name), tensor, shard)
    return layer, torch.cat(exact)


def size_of(layer):
    return sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())


def outcome(config, pack, depth=256, runs=True):
    checks._verdicts.clear()
    layer, exact = load(config, pack, depth)
    before, calls = size_of(layer), sum(radiance_hooks.status()["w4a16"].calls.values())
    layer.quant_method.process_weights_after_loading(layer)
    try:
        found = {"reason": prepare(layer, CONTEXT)}
    except radiance_hooks.KernelError as error:
        found = {"failure": str(error)}
    if runs:
        x = torch.randn(2, 3, depth, generator=torch.Generator().manual_seed(1)).to(DTYPE)
        expected = x.double() @ exact.T + layer.bias.data
        found["error"] = float((layer(x)[0] - expected).norm() / expected.norm())
    fired = sum(radiance_hooks.status()["w4a16"].calls.values()) - calls
    return found | {"fired": fired, "added_bytes": size_of(layer) - before}


def five_percent_off(function, result):
    def wrong(*arguments):
        return result(function(*arguments), arguments).mul_(1.05)

    return wrong


def blind_to_signs(apply_weights):
    """Like Marlin, it gives a wrong result for a negative scale."""

    def apply(kernel, layer, x, bias=None):
        return apply_weights(kernel, layer, x, bias) + 100 * (layer.weight_scale.float() < 0).any()

    return apply


def outcomes():
    from unittest.mock import patch

    found = {f"gptq {group}": outcome(*gptq(group)) for group in (32, 128, -1)}
    found |= {"awq": outcome(*awq())}
    found["auto-round"] = outcome(*auto_round("auto_gptq", 128, gptq(128)[1]))
    found["auto-round awq"] = outcome(*auto_round("auto_awq", 64, awq()[1]))
    found |= {producer: outcome(*nvfp4(producer)) for producer in ("modelopt", "compressed-tensors")}
    found["narrow"] = outcome(*gptq(32), depth=96)
    found["8 bits"] = outcome(*gptq(128, bits=8), runs=False)
    with patch.object(
        stock_kernels.Nvfp4Linear, "apply_weights", blind_to_signs(stock_kernels.Nvfp4Linear.apply_weights)
    ):
        found["negative"] = outcome(*nvfp4("modelopt", sign=-1))
    with patch.object(stock_kernels.Nvfp4Linear, "executed_activation_key", staticmethod(lambda key: key)):
        found["w4a4"] = outcome(*nvfp4("modelopt"))
    with patch.object(Portable, "__call__", five_percent_off(Portable.__call__, lambda _, given: given[1])):
        found["wrong kernel"] = outcome(*awq())
    wrong_stock = five_percent_off(stock_kernels.Int4Linear.apply_weights, lambda result, _: result)
    with patch.object(stock_kernels.Int4Linear, "apply_weights", wrong_stock):
        found["stock disagrees"] = outcome(*gptq(128))
    with patch.object(radiance_hooks, "enabled", lambda hook: "auto"):
        found["auto"] = outcome(*gptq(128))
        on_hopper = patch("radiance_hooks.race.contest.is_hopper", lambda device: True)
        with on_hopper, patch.object(policy, "why_off_in_this_server", lambda hook, config, **_: None):
            found["measured"] = outcome(*gptq(128))
            with patch.object(Int4.PLANS, "speed_up", lambda *shape_and_tokens: 0.9):
                found["slower"] = outcome(*gptq(128))
    with patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        found["invariant"] = outcome(*nvfp4("modelopt"), runs=False)
    importlib.import_module("vllm.preload.daemon")
    return found | {"preload": outcome(*nvfp4("modelopt"))}


if __name__ == "__main__":
    interpreter.install()
    stock_kernels.install()
    vllm_config = VllmConfig()
    model_config = types.SimpleNamespace(dtype=DTYPE, hf_config=types.SimpleNamespace(model_type="made_up"))
    CONTEXT = types.SimpleNamespace(model=torch.nn.Module(), model_config=model_config)
    with set_current_vllm_config(vllm_config), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{sys.argv[1]}", 0, "gloo")
        initialize_model_parallel()
        vllm_config.model_config = CONTEXT.model_config
        print("\n" + json.dumps(outcomes()))
