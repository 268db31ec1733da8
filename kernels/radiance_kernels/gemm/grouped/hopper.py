"""Launches the grouped GEMMs for Hopper."""

import math
from dataclasses import replace
from typing import Any

import triton
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.common.support import multiprocessors
from radiance_kernels.gemm.grouped.decoding import TILE, decoding_gemm
from radiance_kernels.gemm.grouped.persistent import TEAM_TOKENS, Sizes, persistent_gemm
from radiance_kernels.gemm.grouped.resident import HALF, resident_gemm
from radiance_kernels.gemm.grouped.stack import Stack
from radiance_kernels.gemm.grouped.table import Gemm, Table
from radiance_kernels.gemm.matrix import Stored
from radiance_kernels.gemm.pipeline import WARPS, shared_layout
from radiance_kernels.gemm.plans import Plan

_PANELS = 16  # about this many for a program of `resident_gemm`
_BOX_ROWS = 32  # of a copy in `persistent_gemm`
_OPTIONS = {"num_warps": WARPS.value, "launch_pdl": True}
RESIDENT_TOKENS = 16  # in a group. Larger groups of `Stored` weights take the persistent kernel.


def gemm(stack: Stack, pairs_a_row: int, plan: Plan) -> Gemm:
    if not isinstance(stack.routed, Stored):
        return _decoding(stack, pairs_a_row, plan)
    return (_resident if plan.tokens <= RESIDENT_TOKENS else _persistent)(
        stack, stack.routed, pairs_a_row, plan
    )


def _weights(stack: Stack, rows: int) -> dict[str, Any]:
    """TMA copies boxes of this many rows by 128 bytes."""
    both: dict[str, Any] = {"routed": stack.routed, "shared": stack.shared}
    box, layout = [rows, 1024 // stack.routed.BITS], shared_layout(128, stack.routed.BITS, 2)
    weights = {name: TensorDescriptor.from_tensor(each.weight, box, layout) for name, each in both.items()}
    return weights | {f"{name}_scale": each.scale for name, each in both.items()}


def _resident(stack: Stack, matrix: Stored, pairs_a_row: int, plan: Plan) -> Gemm:
    """The plan's depth is in bytes. The result is not weighted."""
    rows, depth = stack.rows, matrix.depth
    along = depth * matrix.BITS // 1024
    panels = math.gcd(along, plan.depth // 128)
    tiles = math.gcd(rows // 64, triton.next_power_of_2(_PANELS // along // 2 + 1))
    arguments = (
        _weights(stack, HALF.value)
        | _OPTIONS
        | {
            "ROWS": rows,
            "DEPTH": depth,
            "SCALE_ROWS": matrix.scale_rows,
            "INTERLEAVE": stack.interleave,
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
        resident_gemm[rows // 64 // tiles, len(table.entries)](
            out, x, table.entries, table.shared_groups, **arguments
        )

    return run


def _persistent(stack: Stack, matrix: Stored, pairs_a_row: int, plan: Plan) -> Gemm:
    """The plan's depth is in bytes, and each of its groups takes `TEAM_TOKENS`."""
    rows, depth, teams = stack.rows, matrix.depth, plan.tokens // TEAM_TOKENS.value
    tile, programs = math.gcd(rows // 2, 128), multiprocessors(matrix.device)
    burst = math.gcd(depth * matrix.BITS // 1024, plan.depth // 128)
    sizes = Sizes(
        rows, depth, matrix.scale_rows, stack.interleave, pairs_a_row, tile, teams, plan.stages, burst
    )
    arguments = _weights(stack, math.gcd(tile, _BOX_ROWS, stack.interleave or 0)) | _OPTIONS
    arguments |= {"S": sizes, "maxnreg": 168 if teams == 2 else 144}  # the average over all warps

    def run(out: Any, x: Any, table: Table, pair_weights: Tensor | None = None) -> None:
        out, x = (each if isinstance(each, tuple) else (each, None) for each in (out, x))
        routes = table.entries, table.last, pair_weights, table.shared_groups, len(out[0])
        persistent_gemm[(min(programs, len(table.entries) * rows // (2 * tile)),)](
            *out, *x, *routes, **arguments
        )

    return run


def _decoding(stack: Stack, pairs_a_row: int, plan: Plan) -> Gemm:
    """The depth is a multiple of 128. A program has a tile for each of `plan.groups`."""
    matrix, all_tiles = stack.routed, stack.rows // TILE.value
    tiles, length = math.gcd(all_tiles, plan.groups), math.gcd(matrix.depth, plan.depth)
    stages = min(plan.stages, matrix.depth // length)
    dense = matrix.decoder(Plan(plan.tokens, 1, length, stages))
    sources = [
        replace(each, block_shape=[tiles * WARPS.value, *each.block_shape[1:]]) for each in dense.weights
    ]
    arguments = dict(zip(("codes", "scales", "zeros"), (*sources, None), strict=False)) | _OPTIONS
    arguments |= {
        "row_scale": dense.weight_scale,
        "STEP": dense.functions[1],
        "ROWS": stack.rows,
        "DEPTH": matrix.depth,
        "INTERLEAVE": stack.interleave,
        "PAIRS_A_ROW": pairs_a_row,
        "COLUMNS": plan.tokens,
        "TILES": tiles,
        "LENGTH": length,
        "STAGES": stages,
        "BYTES": tiles * dense.weight_bytes,
    }

    def run(out: Tensor, x: Tensor, table: Table, pair_weights: Tensor | None = None) -> None:
        decoding_gemm[all_tiles // tiles, len(table.entries)](
            out, x, table.entries, pair_weights, **arguments
        )

    return run
