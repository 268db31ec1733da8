"""Random MoE blocks for the kernels' tests and benchmarks."""

import torch
from torch import Tensor

from radiance_kernels.formats import w4a16
from radiance_kernels.moe import Experts, MoeBlock, Router
from radiance_kernels.moe.four_bit import FourBitExperts, pack_experts

FOUR_BIT = "int4", "int4-zeros", "nvfp4", "mxfp4"


def random_block(
    device: str,
    weights: str = "block",
    count: int = 12,
    top_k: int = 3,
    hidden: int = 256,
    width: int = 128,
    *,
    shared: bool = True,
    renormalise: bool = True,
    interleave: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
) -> MoeBlock:
    """`weights` is 16-bit, FP8 with a scale for each `block` or `row`, or one of `FOUR_BIT` with no shared expert."""

    def matrices(experts: int, rows: int, depth: int) -> tuple[Tensor, Tensor | None]:
        values = torch.randn(experts, rows, depth, device=device, dtype=dtype)
        if weights == "16-bit":
            return values.mul_(depth**-0.5), None
        shape = (rows // 128, depth // 128) if weights == "block" else (rows, 1)
        scale = (0.5 + torch.rand(experts, *shape, device=device)) * depth**-0.5 / 64
        return values.mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn), scale

    def some(experts: int, interleave: int) -> Experts:
        gate_up, down = matrices(experts, 2 * width, hidden), matrices(experts, hidden, width)
        return Experts(gate_up[0], down[0], gate_up[1], down[1], interleave)

    torch.manual_seed(seed)
    gates = (torch.randn(count + 1, hidden, device=device) * hidden**-0.5).to(dtype)
    if weights in FOUR_BIT:
        routed = _four_bit_experts(device, weights, count, hidden, width, dtype)
        return MoeBlock(Router(gates[:count], top_k, renormalise), routed)
    router = Router(gates[:count], top_k, renormalise, gates[count:] if shared else None)
    return MoeBlock(router, some(count, interleave), some(1, 0) if shared else None)


def _four_bit_experts(
    device: str, kind: str, count: int, hidden: int, width: int, dtype: torch.dtype
) -> FourBitExperts:
    """INT4 has groups of 64, or of 32 with zero points."""

    def draw(*shape: int, low: int = 0, high: int = 256) -> Tensor:
        return torch.randint(low, high, (count, *shape), dtype=torch.uint8, device=device)

    def parts(rows: int, depth: int) -> list[Tensor]:
        codes, size = draw(rows, depth // 2), depth**-0.5 / 5
        if kind == "mxfp4":
            return [codes, draw(rows, depth // 32, low=117, high=122)]
        if kind == "nvfp4":
            scales = draw(rows, depth // 16, low=0x60, high=0x7F).view(torch.float8_e4m3fn)
            return [codes, scales, (draw(rows, low=128) * size / 2**15).float()]
        scales = (draw(rows, depth // (64 if kind == "int4" else 32), low=64) * (size / 200)).to(dtype)
        zeros = [] if kind == "int4" else [draw(rows // 8, depth // 8).view(torch.int32)]
        return [codes.view(torch.int32), scales, *zeros]

    pack = getattr(w4a16, f"pack_{kind.removesuffix('-zeros')}")
    return pack_experts(pack, parts(2 * width, hidden), parts(hidden, width), dtype)
