"""`attn_quant`'s kernel beside what Inductor makes of stock's gate and quantiser.

    python benchmarks/attn_fusion.py

Each kernel is timed alone and ahead of `o_proj`, under CUDA graphs. The second figure decides the default: a
row of our kernels alone overlaps launches, which a model's single one cannot.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from timing import describe_machine, time_graph

WIDTH, HIDDEN, TOKENS = 6144, 5120, (1, 32, 512, 8192)  # Qwen3.5-27B's attention
Producer = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
Case = tuple[Producer, Producer, Callable[..., Any]]


def compile_kernels() -> dict[str, Case]:
    """For each scheme and gating: stock compiled as vLLM compiles it, ours, and the `o_proj` that follows."""
    from vllm import _custom_ops
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    from radiance_kernels import gate_mul_quant

    scale = torch.tensor([0.02], device="cuda")
    weight = torch.randn(HIDDEN, WIDTH, device="cuda").to(torch.float8_e4m3fn).t()
    blocks = torch.rand(HIDDEN // 128, WIDTH // 128, device="cuda").t()
    with set_current_vllm_config(VllmConfig()):
        token, static = QuantFP8(False, GroupShape.PER_TOKEN), QuantFP8(True, GroupShape.PER_TENSOR)
        group = QuantFP8(False, GroupShape(1, 128), column_major_scales=True, use_ue8m0=False)
    schemes: dict[str, tuple[Callable[..., Any], dict[str, Any], torch.Tensor]] = {
        "per-token": (token.forward_native, {}, scale),
        "static": (lambda y: static.forward_native(y, scale), {"scale": scale}, scale),
        # Block weights always use the compiled op.
        "1x128": (group.forward_cuda, {"group_size": 128}, blocks),
    }

    def case(
        quantise: Callable[..., Any], options: dict[str, Any], weight_scale: torch.Tensor, gated: bool
    ) -> Case:
        def model(x: torch.Tensor, gate: torch.Tensor) -> Any:
            return quantise(x * gate.sigmoid() if gated else x)

        # Like vLLM: one graph without guards for all sizes, traced and tuned for the largest.
        example = _inputs(max(TOKENS))
        for tensor in example:
            torch._dynamo.mark_dynamic(tensor, 0)
        stock = _without_guards(model, example)

        def ours(x: torch.Tensor, gate: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return gate_mul_quant(x, gate if gated else None, **options)

        def o_proj(q: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            return _custom_ops.cutlass_scaled_mm(q, weight, scales, weight_scale, torch.bfloat16)

        for tokens in TOKENS:
            o_proj(*stock(*_inputs(tokens)))
            o_proj(*ours(*_inputs(tokens)))
        return stock, ours, o_proj

    return {
        f"{name}, {'gated' if gated else 'ungated'}": case(*scheme, gated)
        for name, scheme in schemes.items()
        for gated in (True, False)
    }


def _without_guards(model: Producer, example: tuple[torch.Tensor, ...]) -> Producer:
    """Dynamo tells functions apart by their code, so each case gets a copy of its own."""
    model.__code__ = model.__code__.replace()
    options: dict[str, Any] = {"guard_filter_fn": lambda guards: [False] * len(guards), "size_asserts": False}
    compiled = torch.compile(model, fullgraph=True, options=options)
    compiled(*example)
    return compiled


def time_kernels(cases: dict[str, Case]) -> None:
    from radiance_kernels import gate_mul_quant

    def timed(call: Callable[..., Any], inputs: list[tuple[torch.Tensor, ...]]) -> float:
        return time_graph([functools.partial(call, *pair) for pair in inputs], replays=15).median

    def then(first: Producer, second: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *pair: second(*first(*pair))

    print(f"{'us':20} {'tokens':>6} {'stock':>8} {'ours':>8} {'stock + o_proj':>15} {'ours + o_proj':>15}")
    nvfp4 = functools.partial(gate_mul_quant, global_scale=torch.tensor([500.0], device="cuda"))
    for tokens in TOKENS:
        inputs = [_inputs(tokens) for _ in range(4 if tokens > 512 else 16)]
        for name, (stock, ours, o_proj) in cases.items():
            a, b, c, d = (
                timed(call, inputs) for call in (stock, ours, then(stock, o_proj), then(ours, o_proj))
            )
            print(f"{name:20} {tokens:6} {a:8.2f} {b:8.2f} {c:15.2f} {d:15.2f}", flush=True)
        print(f"{'NVFP4, gated':20} {tokens:6} {'':8} {timed(nvfp4, inputs):8.2f}", flush=True)


def _inputs(tokens: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device="cuda") for _ in range(2))


if __name__ == "__main__":
    print(describe_machine())
    time_kernels(compile_kernels())
