"""A script that takes a device: our patterns and NVFP4 output against vLLM's own quantisers. It prints JSON."""

import json
import sys

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from radiance_hooks.hooks.attn_quant import graph
from radiance_hooks.toolkit.patterns import replacing
from radiance_kernels import gate_mul_quant, reference

DEVICE, HEADS, WIDTH = torch.device(sys.argv[1]), (4, 128), 512
GATES = {
    "gated": lambda x, gate: x * torch.sigmoid(gate),
    "swapped": lambda x, gate: torch.sigmoid(gate) * x,
    "ungated": lambda x, gate: x,
    "one gate a row": lambda x, gate: x * torch.sigmoid(gate[:, :1]),
    "not attention": lambda x, gate: (x + 1) * torch.sigmoid(gate),
}


class NoMatchError(Exception):
    """Ends a compilation whose code nobody would run."""


class Fuse(CustomGraphPass):
    def __init__(self, quantiser):
        found = [graph.patterns(quantiser, gated, HEADS, torch.bfloat16, DEVICE) for gated in (True, False)]
        self.rewrite, self.matches = replacing(*found[0], *found[1]), None

    def __call__(self, fx_graph):
        self.matches = self.rewrite(fx_graph)
        fx_graph.eliminate_dead_code()
        if not self.matches:
            raise NoMatchError

    def uuid(self):
        return None


def compare(fuse, quantise, gating, expected=None):
    """The matches, and the error of the fused FP8 values relative to stock's, or the share of other bytes."""

    def model(x, gate):
        return quantise(GATES[gating](x.view(-1, WIDTH), gate))

    x, gate = (torch.randn(7, *shape, device=DEVICE).bfloat16() for shape in (HEADS, (WIDTH,)))
    torch.compiler.reset()
    for tensor in (x, gate):
        torch._dynamo.mark_dynamic(tensor, 0)
    options = {"post_grad_custom_post_pass": fuse, "enable_auto_functionalized_v2": False}
    fuse.matches = None
    try:
        ours = torch.compile(model, fullgraph=True, options=options)(x, gate)
    except Exception:
        if fuse.matches != 0:
            raise
        return 0, None
    if expected is not None:
        pairs = zip(ours, expected(x, None if gating == "ungated" else gate), strict=True)
        return fuse.matches, max(
            (a.view(torch.uint8) != b.view(torch.uint8)).float().mean().item() for a, b in pairs
        )
    ours, stock = (
        q.float() * scale.reshape(len(scale), -1).repeat_interleave(WIDTH // scale[0].numel(), 1)
        for q, scale in (ours, model(x, gate))
    )
    return fuse.matches, ((ours - stock).norm() / stock.norm()).item()


def patterns():
    scale = torch.tensor([0.02], device=DEVICE)
    token, static = QuantFP8(False, GroupShape.PER_TOKEN), QuantFP8(True, GroupShape.PER_TENSOR)
    group = QuantFP8(False, GroupShape(1, 128), column_major_scales=True, use_ue8m0=False)
    has_compiled_ops = hasattr(torch.ops._C, "scaled_fp4_quant")
    cases = {}
    for form in ["forward_native", "forward_cuda"][: 1 + has_compiled_ops]:
        per_token, fixed, grouped = (getattr(op, form) for op in (token, static, group))
        everything = GATES if form == "forward_native" else ["gated"]
        cases[f"per-token {form}"] = graph.dynamic_fp8(per_token, None), per_token, everything, None
        cases[f"static {form}"] = (
            graph.static_fp8(fixed, (1,)),
            lambda y, f=fixed: f(y, scale),
            ["gated"],
            None,
        )
        cases[f"1x128 {form}"] = graph.dynamic_fp8(grouped, 128), grouped, ["gated"], None
    if has_compiled_ops:  # vLLM's op is traced and then replaced, so it needs no Blackwell card
        cases["NVFP4"] = (
            graph.nvfp4((1,)),
            lambda y: _custom_ops.scaled_fp4_quant(y, scale * 1e4),
            ["gated", "ungated"],
            lambda x, gate: reference.gate_mul_quant(x, gate, global_scale=scale * 1e4),
        )
    results = {}
    for name, (quantiser, quantise, gatings, expected) in cases.items():
        fuse = Fuse(quantiser)
        results |= {f"{name}, {gating}": compare(fuse, quantise, gating, expected) for gating in gatings}
    return results


def nvfp4():
    """How many values and block scales differ from those of vLLM's reference quantiser, read by vLLM's readers."""
    tokens, width = 131, 208
    y = (torch.randn(tokens, width) * torch.logspace(-4, 2, tokens)[:, None]).bfloat16()
    y[5] = 0
    global_scale = torch.tensor([448 * 6 / 100])  # the largest blocks saturate, and the smallest vanish
    values, scales = emulation.ref_nvfp4_quant(y, global_scale, 16)
    packed, swizzled = (
        t.cpu() for t in gate_mul_quant(y.to(DEVICE), None, global_scale=global_scale.to(DEVICE))
    )
    our_scales = emulation.convert_swizzled_to_linear(swizzled, tokens, width, 16)[:, : width // 16].float()
    return {
        "values": int((emulation.break_fp4_bytes(packed, torch.float32) != values).sum()),
        "scales": int((our_scales != scales).sum()),
        "scale range": [scales.min().item(), scales.max().item()],
    }


if __name__ == "__main__":
    if DEVICE.type == "cpu":
        from radiance_hooks.testing import interpreter

        interpreter.install()
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch._inductor.config.patch(force_disable_caches=True):
        print(json.dumps({"nvfp4": nvfp4(), "patterns": patterns()}))
