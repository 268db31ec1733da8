"""Random MoE blocks for the kernels' tests and benchmarks."""

import torch
from torch import Tensor

from radiance_kernels.moe import Experts, MoeBlock, Router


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
    """`weights` is 16-bit, or FP8 with a scale for each `block` or `row`."""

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
    router = Router(gates[:count], top_k, renormalise, gates[count:] if shared else None)
    return MoeBlock(router, some(count, interleave), some(1, 0) if shared else None)
