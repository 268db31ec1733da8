"""One GDN decoder layer of the 27B under CUDA graphs, with each of our decode kernels in turn replaced by vLLM's.

python benchmarks/decode_layer.py
"""

from collections.abc import Callable

import torch
from layer import DIM, MODELS, Layer, layers_of, time_layers
from timing import describe_machine
from torch import Tensor

from radiance_kernels import gdn

REQUESTS = (1, 8, 32, 64)


def vllm_core(layer: Layer, step: gdn.Requests, qkv: Tensor, b: Tensor, a: Tensor) -> Tensor:
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent

    (taps, *gates), slots = layer.parameters, step.slots[:, 0]
    out = qkv.new_empty(len(qkv), layer.geometry.values, DIM)
    mixed = causal_conv1d_update(qkv, layer.cache.history, taps, None, "silu", slots)
    fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode(
        mixed, a, b, *gates, DIM**-0.5, layer.cache.states, out[:, None], slots, True
    )
    return out.flatten(1)


def on_a_side_stream(layer: Layer, wide: Callable[[], Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
    """As vLLM runs `in_proj_ba`."""
    main = torch.cuda.current_stream()
    layer.side.wait_stream(main)
    with torch.cuda.stream(layer.side):
        narrow = y @ layer.ba.T
    result = wide()
    main.wait_stream(layer.side)
    return result, narrow


def main() -> None:
    print(f"{describe_machine()}\nmicroseconds for a layer at {REQUESTS} requests")
    for form in "block_fp8", "fp8", "mxfp4":
        layers = layers_of(form, MODELS["27B"])
        for name in "ours", "vLLM's GDN step", "vLLM's in_proj_ba", *["vLLM's GEMMs"] * (form != "mxfp4"):
            for layer in layers:
                layer.core = vllm_core if "GDN" in name else Layer.our_core
                layer.project = Layer.beside if name == "ours" or "GDN" in name else on_a_side_stream
                layer.gemms = [matrix.stock if "GEMMs" in name else matrix.ours for matrix in layer.matrices]
            times = "".join(f"{time_layers(layers, requests):8.1f}" for requests in REQUESTS)
            print(f"{form:10} {name:18} {times}", flush=True)


if __name__ == "__main__":
    main()
