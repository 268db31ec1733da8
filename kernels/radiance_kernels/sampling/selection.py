"""The k best of a few thousand scores, without sorting them. Of equal scores, the earlier ones are taken."""

import triton
import triton.language as tl

from radiance_kernels.sampling.scores import NEVER


@triton.jit
def best_of(
    scores: tl.tensor, ids: tl.tensor, k: tl.tensor, scratch: tl.tensor, ROOM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns `ROOM` scores and ids in their given order, filled up with -inf and -1. `scratch` has 2 * ROOM int32."""
    bits = tl.where(scores == 0.0, 0.0, scores).to(tl.int32, bitcast=True)  # -0 equals 0
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # integers in the order of the floats
    floor = _kth_largest(keys, k)
    is_drawable = scores > NEVER
    above, tied = (keys > floor) & is_drawable, (keys == floor) & is_drawable
    both = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # one sum counts both kinds
    so_far, total = tl.cumsum(both, 0), tl.sum(both, 0)
    vacant = k - (total & 0xFFFF)
    place = (so_far & 0xFFFF) + tl.minimum(so_far >> 16, vacant) - 1
    is_taken = above | (tied & ((so_far >> 16) <= vacant))
    tl.store(scratch + place, bits, is_taken)
    tl.store(scratch + ROOM + place, ids, is_taken)
    tl.debug_barrier()
    lanes = tl.arange(0, ROOM)
    is_filled = lanes < (total & 0xFFFF) + tl.minimum(total >> 16, vacant)
    taken = tl.load(scratch + lanes, is_filled, 0).to(tl.float32, bitcast=True)
    return tl.where(is_filled, taken, NEVER), tl.load(scratch + ROOM + lanes, is_filled, -1)


@triton.jit
def _kth_largest(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """By bisection. It may end early, with a smaller value that exactly k keys reach."""
    floor, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    while step > 0:
        reaching = tl.sum((keys >= (floor + step).to(tl.int32)).to(tl.int32), 0)
        floor = tl.where(reaching >= k, floor + step, floor)
        step = tl.where(reaching == k, 0, step >> 1)
    return floor.to(tl.int32)
