"""The PTX that applies a block's exceptions to a stage of one or two units.

For each unit, a thread has four words of high bytes for the upper rows and four for the lower. These are the
outputs, and the first inputs. Then come the header, the address of the side list, its length, and the word of the
block at which the stage starts. Each is given once for every word of the upper rows.
"""

INTERLEAVE = "prmt.b32 $0, $2, $3, 0x5140; prmt.b32 $1, $2, $3, 0x7362;"  # low and high bytes
_UNIT_WORDS = 256


def apply_header() -> str:
    """For plain Triton, which promises no layout. It takes four elements, and skips them if their headers are empty.

    Each has its two words of high bytes, which are also the outputs, its place in the block, and the header.
    """
    lines = [f"mov.b32 ${i}, ${8 + i};" for i in range(8)]
    lines += ["or.b32 any, $20, $21;", "or.b32 any, any, $22;", "or.b32 any, any, $23;"]
    lines += ["setp.eq.s32 hit, any, 0;", "@hit bra DONE;"]
    for entry in range(20, 36):
        i = entry % 4
        lines += [
            f"shr.u32 place, ${entry}, 5;",
            "and.b32 place, place, 24;",
            f"and.b32 flip, ${entry}, 255;",
        ]
        lines += ["shl.b32 flip, flip, place;", f"shr.s32 place, ${entry}, 10;"]
        for half in range(2):
            lines += [
                f"setp.eq.s32 hit, place, ${16 + i};",
                f"@hit xor.b32 ${4 * half + i}, ${4 * half + i}, flip;",
            ]
            lines += ["sub.s32 place, place, 128;"]
    return "\n".join(["{", ".reg .pred hit;", ".reg .b32 any, place, flip;", *lines, "DONE:", "}"])


def operands(units: int) -> str:
    count = 4 * units
    return ",".join(["=r"] * 2 * count + ["r"] * 3 * count + ["l"] * count + ["r"] * 2 * count)


def apply_exceptions(units: int) -> str:
    """All threads of a warp read the same entries, so the branches are uniform."""
    count = 4 * units
    header, side, length, start = (count * at for at in range(4, 8))
    words = [
        _UNIT_WORDS * unit + 128 * half + word
        for half in range(2)
        for unit in range(units)
        for word in range(4)
    ]
    copies = "".join(f"mov.b32 ${i}, ${2 * count + i};\n" for i in range(2 * count))
    flips = "".join(
        f"setp.eq.s32 hit, place, {word};\n@hit xor.b32 ${i}, ${i}, flip;\n" for i, word in enumerate(words)
    )
    return f"""{{
.reg .pred hit;
.reg .b32 entry, second, third, fourth, place, flip, lane, words, first;
.reg .b64 list, address;
mov.b32 entry, ${header};
mov.b32 second, ${header + 1};
mov.b32 third, ${header + 2};
mov.b32 fourth, ${header + 3};
mov.b64 list, ${side};
mov.b32 words, ${length};
mov.b32 first, ${start};
{copies}mov.u32 lane, %laneid;
NEXT:
setp.eq.s32 hit, entry, 0;
@hit bra.uni DONE;
setp.gt.s32 hit, entry, 0;
@hit bra.uni APPLY;
not.b32 place, entry;
setp.ge.s32 hit, place, words;
@hit bra.uni DONE;
sub.s32 second, entry, 1;
mad.wide.s32 address, place, 4, list;
ld.global.b32 entry, [address];
setp.le.s32 hit, entry, 0;
@hit bra.uni DONE;
APPLY:
shr.u32 place, entry, 5;
and.b32 place, place, 24;
and.b32 flip, entry, 255;
shl.b32 flip, flip, place;
shr.u32 place, entry, 10;
mad.lo.s32 place, lane, -4, place;
sub.s32 place, place, first;
{flips}mov.b32 entry, second;
mov.b32 second, third;
mov.b32 third, fourth;
mov.b32 fourth, 0;
bra.uni NEXT;
DONE:
}}"""
