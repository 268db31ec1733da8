"""Speed-ups as bars. They are drawn with Pillow, which every vLLM installation has."""

import io
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from radiance_hooks.bench.job import STOCK

_FONT = ImageFont.load_default(15)
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777")
_MARGIN, _ROW, _PLOT, _VALUES = 20, 24, 480, 190  # pixels


class Bar(NamedTuple):
    ratio: float
    low: float
    high: float
    note: str


def bars_of(report: dict[str, Any]) -> dict[str, dict[str, Bar]]:
    """By measure and arm. The whiskers span the arm's slowest and fastest rounds."""
    groups: dict[str, dict[str, Bar]] = {}
    for measure, stock in report["arms"][STOCK]["times"].items():
        for name, arm in report["arms"].items():
            time, base = arm["times"][measure], stock["median_ms"]
            if name != STOCK:
                limits = base / max(time["rounds_ms"]), base / min(time["rounds_ms"])
                note = f"{base:.2f} to {time['median_ms']:.2f} ms"
                groups.setdefault(measure, {})[name] = Bar(time["speed_up"], *limits, note)
    return groups


def draw(title: str, groups: Mapping[str, Mapping[str, Bar]]) -> bytes:
    """The PNG file."""
    bars = [(name, bar) for group in groups.values() for name, bar in group.items()]
    colours = dict(zip(dict.fromkeys(name for name, _ in bars), itertools.cycle(_COLOURS), strict=False))
    top = max(1.1, *(bar.high for _, bar in bars))
    labels = [*groups, *(f"    {name}" for name in colours)]
    left = 2 * _MARGIN + math.ceil(max(map(_FONT.getlength, labels)))
    width = max(left + _PLOT + _VALUES, math.ceil(_FONT.getlength(title)) + _MARGIN) + _MARGIN
    bottom = (2 + len(groups) + len(bars)) * _ROW
    image = Image.new("RGB", (width, bottom + 3 * _ROW), "white")
    pen = ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, anchor: str = "lm", colour: str = "black") -> None:
        pen.text((x, y), " ".join(text.split()), colour, _FONT, anchor)

    def x_of(ratio: float) -> float:
        return left + _PLOT * ratio / top

    write(_MARGIN, _ROW, title)
    rows = itertools.count(2 * _ROW + _ROW // 2, _ROW)
    for measure, group in groups.items():
        write(_MARGIN, next(rows), measure)
        for (name, bar), y in zip(group.items(), rows, strict=False):
            write(_MARGIN + 16, y, name, colour="#555555")
            pen.rectangle((left, y - 9, x_of(bar.ratio), y + 9), colours[name])
            pen.line((x_of(bar.low), y, x_of(bar.high), y), "black", 2)
            write(left + _PLOT + 10, y, f"{bar.ratio:.2f}x, {bar.note}")
    for ratio, text in (0, "0"), (1, "stock"):
        pen.line((x_of(ratio), 2 * _ROW, x_of(ratio), bottom + 4), "black")
        write(x_of(ratio), bottom + 16, text, "mm")
    write(left + _PLOT / 2, bottom + 44, "speed against stock: longer is faster", "mm")
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
