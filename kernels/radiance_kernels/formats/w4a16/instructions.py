"""The PTX that turns a word of eight codes into four registers of the tensor cores' operand.

$0 to $3 are the registers, $4 is the word and $5 the scales of rows `r` and `r + 8`, one in each half. Even
registers belong to the first row. ptxas folds the moves that repeat a half into the arithmetic.

Before sm_90, `fma` is the only arithmetic on pairs of bfloat16, and `by_fma` keeps to it.
"""

_AND_OR = "0xEA"  # lop3's table for (a & b) | c


def _repeat_halves(source: str, name: str) -> list[str]:
    return [
        f"mov.b32 {{low, high}}, {source};",
        f"mov.b32 {name}0, {{low, low}};",
        f"mov.b32 {name}1, {{high, high}};",
    ]


def _shift(target: str, left: int) -> str:
    return f"{'shl.b32' if left >= 0 else 'shr.u32'} {target}, $4, {abs(left)};"


def _subtract(kind: str, i: int, by_fma: bool) -> list[str]:
    if by_fma and kind == "bf16x2":
        return ["mov.b32 sign, 0xBF80BF80;", f"fma.rn.{kind} value{i}, zero{i % 2}, sign, value{i};"]
    return [f"sub.rn.{kind} value{i}, value{i}, zero{i % 2};"]


def _multiply(kind: str, i: int, by_fma: bool) -> list[str]:
    if by_fma and kind == "bf16x2":
        return ["mov.b32 sign, 0x80008000;", f"fma.rn.{kind} value{i}, value{i}, scale{i % 2}, sign;"]
    return [f"mul.rn.{kind} value{i}, value{i}, scale{i % 2};"]


def _block(lines: list[str]) -> str:
    """Outputs are written last, because one may share a register with an input."""
    declarations = [".reg .b16 low, high;", ".reg .b32 pair, sign, value<4>, scale<2>, zero<2>;"]
    return "\n".join(["{", *declarations, *lines, *(f"mov.b32 ${i}, value{i};" for i in range(4)), "}"])


def int4(is_bf16: bool, by_fma: bool = False) -> str:
    """$6 has the two zero points, in its lowest nibbles.

    A nibble in the last bits of 128 (bfloat16) or 1024 (float16) adds its value to that number. The zero point
    gets the same offset, so the difference is exact.
    """
    kind, offset = ("bf16x2", "0x43004300") if is_bf16 else ("f16x2", "0x64006400")
    lines = ["mul.lo.u32 pair, $6, 0x1001;", f"lop3.b32 pair, pair, 0x000F000F, {offset}, {_AND_OR};"]
    lines += _repeat_halves("pair", "zero") + _repeat_halves("$5", "scale")
    for i in range(4):
        lines += [
            _shift(f"value{i}", -4 * i),
            f"lop3.b32 value{i}, value{i}, 0x000F000F, {offset}, {_AND_OR};",
            *_subtract(kind, i, by_fma),
            *_multiply(kind, i, by_fma),
        ]
    return _block(lines)


def nvfp4(is_bf16: bool, by_fma: bool = False) -> str:
    """Here $5 has a byte for each scale.

    A code's three bits of magnitude go where the exponent meets the mantissa. That gives its value times 2^-14 in
    float16, and times 2^-126 in bfloat16, where the scale's exponent is raised by the difference. The product
    has six significant bits, and is exact.
    """
    kind, last_bit, raised = ("bf16x2", 6, 0x70007000) if is_bf16 else ("f16x2", 9, 0)
    lines = ["prmt.b32 pair, $5, 0, 0x4140;", f"mad.lo.u32 pair, pair, {1 << last_bit - 2}, {raised};"]
    lines += _repeat_halves("pair", "scale")
    for i in range(4):
        lines += [
            _shift("sign", 12 - 4 * i),
            "and.b32 sign, sign, 0x80008000;",
            _shift(f"value{i}", last_bit - 4 * i),
            f"lop3.b32 value{i}, value{i}, {0x00070007 << last_bit}, sign, {_AND_OR};",
            *_multiply(kind, i, by_fma),
        ]
    return _block(lines)
