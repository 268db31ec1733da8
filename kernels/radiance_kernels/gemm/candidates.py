"""The plans that are worth timing for a matrix, and those that it has before any was timed."""

from collections.abc import Iterator

import torch

from radiance_kernels.common.support import interpreting, multiprocessors
from radiance_kernels.gemm.matrix import Matrix, Stored
from radiance_kernels.gemm.plans import PORTABLE_ROWS, Plan, Row, Shape

_STORED_BUCKETS = 8, 16, 32, 64
_BUCKETS = 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096
_PORTABLE_BUCKETS = *_STORED_BUCKETS, 256, 4096
_HOPPER_SHARED_BYTES = 227 * 1024
# Two programs then fit the 99 KiB of the smallest cards, and one fits AMD's 64.
_PORTABLE_RING_BYTES = 48 * 1024
# groups, depth, stages
_FEW = (
    (1, 256, 3),
    (1, 256, 5),
    (1, 256, 8),
    (1, 512, 2),
    (1, 512, 4),
    (2, 256, 4),
    (2, 256, 7),
    (3, 256, 5),
)
_MANY = (
    (1, 256, 3),
    (2, 128, 4),
    (2, 128, 5),
    (2, 256, 3),
    (2, 256, 4),
    (3, 128, 6),
    (3, 256, 3),
    (3, 256, 5),
)
# With 16-bit activations: groups, depth, and the KiB of the ring, which decide how many programs share an SM.
_WIDE_FEW = {
    4: ((1, 128, 52), (1, 256, 54), (1, 256, 72), (1, 256, 104), (1, 512, 104), (2, 256, 104), (3, 256, 200)),
    12: ((1, 128, 54), (1, 128, 70), (1, 128, 104), (1, 128, 200), (2, 128, 104), (2, 128, 200)),
}
_BOTH = (1, 128, 70), (1, 128, 104), (2, 128, 104), (2, 128, 220), (3, 128, 210)
_WIDE_MANY = {4: (*_BOTH, (2, 256, 220)), 12: (*_BOTH, (2, 64, 220), (3, 64, 210))}


def _with_parts(plan: Plan, programs: int, depth: int, processors: int) -> Iterator[Plan]:
    """The splits of K that fill the card once or twice."""
    counts = {min(waves * processors // programs, depth // 1024, 8) for waves in (1, 2)}
    return (plan._replace(parts=parts) for parts in sorted(counts) if parts > 1)


def _for_fp8(tokens: int, shape: Shape, processors: int) -> Iterator[Plan]:
    """Rings that leave room on an SM for four, three, two or one program."""
    plans = [Plan(tokens, 1, 256, kb * 1024 // ((64 + tokens) * 256)) for kb in (52, 72, 100, 150, 200)]
    plans = [plan for plan in dict.fromkeys(plans) if plan.stages >= 2]
    yield from plans
    for plan in plans[-3::2]:
        yield from _with_parts(plan, shape[0] // 64, shape[1], processors)


def _for_decoded(tokens: int, shape: Shape, processors: int) -> Iterator[Plan]:
    """For four bits that are decoded to FP8."""
    if tokens <= 32:
        tiles = [(max(tokens, 8 // slices), slices) for slices in (1, 2, 4)]
    else:
        tiles = [(size, 1) for size in (32, 64, 128, 256) if tokens / 16 <= size < 2 * tokens or size == 128]
        tiles += [(32, 2)] * (tokens == 64)
    for size, slices in tiles:
        for groups, depth, stages in _FEW if size <= 32 else _MANY:
            plan = Plan(size, groups, depth, stages, slices).fitted(shape[1])
            shared = stages * depth * (plan.columns + 33 * groups) + groups * 8192
            if shared <= _HOPPER_SHARED_BYTES and (plan.columns < 256 or groups == 2):
                yield plan
                if tokens >= 16 and slices == 1:
                    yield from _with_parts(
                        plan, -(-tokens // size) * -(-shape[0] // (64 * groups)), shape[1], processors
                    )


def _for_wide(bits: int, tokens: int, shape: Shape, processors: int) -> Iterator[Plan]:
    """Plans for 16-bit activations. A group alternates between decoding and multiplying, so an SM needs several."""
    if tokens <= 32:
        tiles = [(max(tokens, 8 // slices), slices) for slices in (1, 2, 4) if tokens * slices <= 32]
    else:
        tiles = [(size, 1) for size in (64, 128, 256) if min(tokens / 8, 128) <= size < 2 * tokens]
    for size, slices in tiles:
        for groups, depth, kb in (_WIDE_FEW if size <= 32 else _WIDE_MANY)[bits]:
            stages = kb * 1024 // (depth * (2 * size * slices + (8 * bits + 4 * (bits == 4)) * groups))
            plan = Plan(size, groups, depth, stages, slices).fitted(shape[1])
            suits = (size < 256 or groups == 2) and (size < 128 or groups > 1)
            if suits and stages >= 2 + (size < 256):
                yield plan
                if tokens >= 8 and slices == 1:
                    yield from _with_parts(
                        plan, -(-tokens // size) * -(-shape[0] // (64 * groups)), shape[1], processors
                    )


def _for_plain(tokens: int, shape: Shape, processors: int) -> Iterator[Plan]:
    """Rings that leave room on an SM for three, two or one program."""
    for groups, kb in (1, 70), (1, 104), (2, 104), (1, 200):
        plan = Plan(tokens, groups, 128, kb * 4 // (64 * groups + tokens))
        if plan.stages >= 2:
            yield plan
            yield from _with_parts(plan, -(-shape[0] // (64 * groups)), 2 * shape[1], processors)


def _portable(matrix: Matrix, tokens: int, groups: int, depth: int) -> Plan:
    """A plan for the portable kernel, which keeps all stages but one in shared memory."""
    depth = matrix.tiles().depth(max(min(depth, 2 ** (matrix.depth - 1).bit_length()), 64))
    size = min(tokens, 128 if depth * matrix.BITS <= 512 else 64)
    stage = depth * (groups * PORTABLE_ROWS * matrix.BITS // 8 + size * (2 if "plain" in matrix.INPUT else 1))
    return Plan(size, groups, depth, 1 + min(max(_PORTABLE_RING_BYTES // stage, 1), 4))


def _for_portable(matrix: Matrix, tokens: int) -> Iterator[Plan]:
    """Plans for the portable kernel. With few tokens, the first splits K until each SM has about six programs."""
    step = 256 if matrix.BITS <= 8 else 128
    few = [(2, step), (1, step), (2, step // 2), (2, 2 * step), (4, step // 2)]
    if matrix.device.type == "cuda" and torch.cuda.get_device_capability(matrix.device)[0] == 10:
        # From 64 rows on, this card's own instructions need the weights in shared memory.
        few = few[1:] + few[:1]
    many = ((2, 128), (4, 64), (2, 64))[tokens > 64 :] if matrix.BITS <= 8 else ((2, 64), (1, 64))
    for groups, depth in few if tokens <= 16 else many:
        plan = _portable(matrix, tokens, groups, depth)
        programs = -(-tokens // plan.tokens) * -(-matrix.rows // (groups * PORTABLE_ROWS))
        for waves in (6, 0, 3) if tokens <= 16 else (2, 0, 4):
            parts = min(round(waves * multiprocessors(matrix.device) / programs), matrix.depth // 1024, 8)
            yield plan._replace(parts=max(parts, 1))


def buckets(matrix: Matrix) -> list[int]:
    """The most tokens of each plan in a table."""
    if matrix.MOST_TOKENS:
        return list(_STORED_BUCKETS)
    if not matrix.has_pipeline():
        return list(_PORTABLE_BUCKETS)
    return sorted(_BUCKETS if "plain" in matrix.INPUT else (2, 192, *_BUCKETS))


def candidates(matrix: Matrix, tokens: int, dtype: torch.dtype = torch.bfloat16) -> list[Row]:
    """The plans to time. On Hopper they depend on the activations' type, and on whether weights need decoding."""
    sizes, is_wide = (
        (tokens, (matrix.rows, matrix.depth), multiprocessors(matrix.device)),
        "plain" in matrix.INPUT,
    )
    if not matrix.has_pipeline():
        found = _for_portable(matrix, tokens)
    elif isinstance(matrix, Stored):
        found = (_for_plain if is_wide else _for_fp8)(*sizes)
    else:
        found = _for_wide(matrix.BITS, *sizes) if is_wide else _for_decoded(*sizes)
    rows = [Row(tokens, plan) for plan in dict.fromkeys(found)]
    return rows + [rows[0]._replace(expand=True)] * (matrix.can_expand(dtype) and tokens >= 256)


def proposed(matrix: Matrix, dtype: torch.dtype) -> tuple[Row, ...]:
    """On Hopper, the rows of the nearest shape in the format's table."""
    if matrix.has_pipeline():
        return matrix.PLANS.rows_for(matrix.rows, matrix.depth)
    # The interpreter gets fewer plans, because each costs a check at load.
    counts = [16, *buckets(matrix)[3:5]] if interpreting() else buckets(matrix)
    expands = matrix.can_expand(dtype)
    return tuple(Row(count, next(_for_portable(matrix, count)), expands and count > 64) for count in counts)
