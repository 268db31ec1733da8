"""The layer-by-expert heat map. It is drawn with Pillow, which every vLLM installation has."""

import io
import math

from PIL import Image, ImageDraw, ImageFont

from radiance_hooks.formats.experts.usage import Usage

Colour = tuple[int, int, int]

OCTAVES = 3  # the scale runs from 1/8 of an even share to 8 times it
UNUSED: Colour = (0, 0, 0)
NOT_COUNTED: Colour = (200, 200, 200)
_COLD_TO_HOT = ((33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43))
_FONT = ImageFont.load_default(13)
_TOP, _BOTTOM, _MARGIN, _DRAFT_GAP, _LEGEND_WIDTH = 56, 104, 20, 8, 640


def colour(load: float) -> Colour:
    """The colour of an expert whose load is `load` times its layer's mean."""
    if not load:
        return UNUSED
    position = (min(max(math.log2(load) / OCTAVES, -1), 1) + 1) / 2 * (len(_COLD_TO_HOT) - 1)
    below = min(int(position), len(_COLD_TO_HOT) - 2)
    pairs = zip(_COLD_TO_HOT[below], _COLD_TO_HOT[below + 1], strict=True)
    red, green, blue = (round(a + (b - a) * (position - below)) for a, b in pairs)
    return red, green, blue


def draw(layers: list[Usage], title: str, by_weight: bool) -> bytes:
    """The PNG file."""
    experts = max(len(layer.counts) for layer in layers)
    cell, row = max(3, min(80, 1280 // experts)), max(14, min(40, 640 // len(layers)))
    left = (
        _MARGIN + 8 + math.ceil(max(_FONT.getlength(text) for text in ("layer", *(x.label for x in layers))))
    )
    tops = [_TOP + at * row + _DRAFT_GAP * (layer.part == "draft") for at, layer in enumerate(layers)]
    bottom = tops[-1] + row
    width = max(experts * cell, _LEGEND_WIDTH, math.ceil(_FONT.getlength(title)))
    image = Image.new("RGB", (left + width + _MARGIN, bottom + _BOTTOM), "white")
    pen = ImageDraw.Draw(image)
    _text(pen, left, 20, title, "lm")
    _text(pen, left - 8, _TOP - 12, "layer", "rm")
    for top, layer in zip(tops, layers, strict=True):
        _text(pen, left - 8, top + row // 2, layer.label, "rm")
        for expert, share in enumerate(layer.shares(by_weight)):
            fill = colour(share * len(layer.counts)) if layer.counted else NOT_COUNTED
            pen.rectangle((left + expert * cell, top, left + (expert + 1) * cell - 1, top + row - 1), fill)
    pen.rectangle((left - 1, tops[0] - 1, left + experts * cell, bottom), outline="grey")
    for expert in range(0, experts, 2 ** max(0, math.ceil(math.log2(40 / cell)))):
        centre = left + expert * cell + cell // 2
        pen.line((centre, bottom, centre, bottom + 4), "black")
        _text(pen, centre, bottom + 13, str(expert), "mm")
    _text(pen, left + experts * cell // 2, bottom + 32, "expert", "mm")
    _legend(pen, left, bottom + 56, "gate weight" if by_weight else "tokens")
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _legend(pen: ImageDraw.ImageDraw, left: int, top: int, measure: str) -> None:
    octave = 40  # pixels
    for x in range(2 * OCTAVES * octave + 1):
        pen.line((left + x, top, left + x, top + 14), colour(2 ** (x / octave - OCTAVES)))
    for power in range(-OCTAVES, OCTAVES + 1):
        text = f"1/{2**-power}" if power < 0 else str(2**power)
        _text(pen, left + (power + OCTAVES) * octave, top + 25, text, "mm")
    left += 2 * OCTAVES * octave + 10
    _text(pen, left, top + 7, f"{measure} / layer mean", "lm")
    for x, fill, text in ((left + 180, UNUSED, "unused"), (left + 270, NOT_COUNTED, "not counted")):
        pen.rectangle((x, top, x + 14, top + 14), fill)
        _text(pen, x + 20, top + 7, text, "lm")


def _text(pen: ImageDraw.ImageDraw, x: int, y: int, text: str, anchor: str) -> None:
    pen.text((x, y), " ".join(text.split()), "black", _FONT, anchor)
