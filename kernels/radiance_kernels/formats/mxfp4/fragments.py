"""Gluon device code that turns packed codes into the FP8 register operand of Hopper's wgmma."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radiance_kernels.gemm.pipeline import WARPS, accumulator_layout

# Eight codes become eight FP8 numbers. Two multiply-adds build the block's table of eight magnitudes from its
# shift, `prmt` looks up four at a time, and `lop3` adds the signs.
_DECODE = gl.constexpr("""{
.reg .b32 shift, low, high, first, second, signs;
prmt.b32 shift, $3, 0, $4;
mad.lo.u32 low, shift, 0x08080800, 0x14100800;
mad.lo.u32 high, shift, 0x08080808, 0x24201C18;
and.b32 first, $2, 0x77777777;
shr.u32 second, first, 16;
prmt.b32 first, low, high, first;
prmt.b32 second, low, high, second;
shl.b32 signs, $2, 4;
lop3.b32 $0, first, signs, 0x80808080, 0xF8;
lop3.b32 $1, second, $2, 0x80808080, 0xF8;
}""")


@gluon.constexpr_function
def shift_layout(depth: int) -> gl.DistributedLinearLayout:
    """[WARPS, depth / 16] words of shifts. The four threads that share two rows all read those rows' word."""
    registers = [[0, 8 << bit] for bit in range((depth // 128).bit_length() - 1)]
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[1, 0], [2, 0]], [], [WARPS.value, depth // 16])


@gluon.constexpr_function
def _only_axis(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    for other in reversed(range(6)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def decode(words: gl.tensor, shifts: gl.tensor, DEPTH: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """One tile of 16 rows by `DEPTH` for each warp. No code moves between threads."""
    UNITS: gl.constexpr = DEPTH // 128
    # warp, 128 columns, 64 columns, row, thread, word
    HELD: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 1, 4], [1, 1, 1, 8, 4, 1], [WARPS, 1, 1, 1, 1, 1], [5, 4, 3, 2, 1, 0]
    )
    words = gl.convert_layout(words.reshape([WARPS, UNITS, 2, 8, 4, 4]), HELD, assert_trivial=True)
    shifts = gl.convert_layout(shifts.reshape([WARPS, UNITS, 1, 8, 1, 1]), HELD)
    nibble = gl.arange(0, 2, _only_axis(2, HELD))[None, None, :, None, None, None]
    byte = gl.arange(0, 4, _only_axis(5, HELD))[None, None, None, None, None, :]
    operands = words, (shifts >> (4 * nibble)) & 0x0F0F0F0F, byte + 0x4440
    first, second = gl.inline_asm_elementwise(_DECODE, "=r,=r,r,r,r", operands, (gl.int32, gl.int32), True, 1)
    # Each register holds four numbers. Repeating it four times gives the tensor the shape of those numbers,
    # and the last line, which compiles to nothing, reads one copy as the four.
    quads = gl.join(first, second).reshape([WARPS, 2 * UNITS, 8, 4, 2, 2, 2])
    quads = gl.join(quads, quads)
    quads = gl.join(quads, quads).permute([0, 5, 2, 1, 4, 6, 3, 7, 8]).reshape([WARPS * 16, DEPTH])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 4)
    quads = gl.convert_layout(quads, OPERAND, assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [quads], gl.float8e4nv, True, 4)
