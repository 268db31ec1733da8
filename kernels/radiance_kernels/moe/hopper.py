"""Launches the two Hopper kernels for FP8 and 16-bit experts."""

import math
from typing import Any

import triton
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.common.support import multiprocessors
from radiance_kernels.gemm.pipeline import WARPS, shared_layout
from radiance_kernels.gemm.plans import Plan
from radiance_kernels.moe.persistent import TEAM_TOKENS, Sizes, persistent_gemm
from radiance_kernels.moe.pipeline import HALF, grouped_gemm
from radiance_kernels.moe.table import Gemm, Table
from radiance_kernels.moe.weights import Matrices

_PANELS = 16  # about so many for a program of `grouped_gemm`
_OPTIONS = {"num_warps": WARPS.value, "launch_pdl": True}


def _weights(matrices: Matrices, rows: int) -> dict[str, Any]:
    """TMA copies boxes of so many rows by 128 bytes."""
    size = matrices.routed.element_size()
    box, layout = [rows, 128 // size], shared_layout(128, 8 * size, 2)
    routed, shared = (TensorDescriptor.from_tensor(each.flatten(0, 1), box, layout) for each in matrices[:2])
    scales = {"routed_scale": matrices.routed_scale, "shared_scale": matrices.shared_scale}
    return {"routed": routed, "shared": shared, **scales}


def for_few(matrices: Matrices, pairs_a_row: int, plan: Plan) -> Gemm:
    """The plan's depth is in bytes. The result is not weighted."""
    _, rows, depth = matrices.routed.shape
    along = depth * matrices.routed.element_size() // 128
    panels = math.gcd(along, plan.depth // 128)
    tiles = math.gcd(rows // 64, triton.next_power_of_2(_PANELS // along // 2 + 1))
    arguments = (
        _weights(matrices, HALF.value)
        | _OPTIONS
        | {
            "ROWS": rows,
            "DEPTH": depth,
            "SCALE_ROWS": matrices.scale_rows,
            "INTERLEAVE": matrices.interleave,
            "PAIRS_A_ROW": pairs_a_row,
            "COLUMNS": plan.tokens,
            "TILES": tiles,
            "PANELS": panels,
            "STAGES": min(plan.stages * plan.depth // 128, tiles * along) // panels,
            "UNITS": triton.next_power_of_2(max(2, tiles * along)),
        }
    )

    def run(out: Tensor, x: Tensor, table: Table, pair_weights: Tensor | None = None) -> None:
        assert pair_weights is None
        grouped_gemm[rows // 64 // tiles, len(table.entries)](
            out, x, table.entries, table.shared_groups, **arguments
        )

    return run


def for_many(matrices: Matrices, pairs_a_row: int, plan: Plan) -> Gemm:
    (_, rows, depth), teams = matrices.routed.shape, plan.tokens // TEAM_TOKENS.value
    tile, programs = math.gcd(rows // 2, 128), multiprocessors(matrices.routed.device)
    sizes = Sizes(
        rows, depth, matrices.scale_rows, matrices.interleave, pairs_a_row, tile, teams, plan.stages
    )
    arguments = _weights(matrices, math.gcd(tile, matrices.interleave or 0)) | _OPTIONS
    arguments |= {"S": sizes, "maxnreg": 168 if teams == 2 else 144}  # the average over all warps

    def run(out: Any, x: Any, table: Table, pair_weights: Tensor | None = None) -> None:
        out, x = (each if isinstance(each, tuple) else (each, None) for each in (out, x))
        routes = table.entries, table.last, pair_weights, table.shared_groups, len(out[0])
        persistent_gemm[(min(programs, len(table.entries) * rows // (2 * tile)),)](
            *out, *x, *routes, **arguments
        )

    return run
