"""The layer-by-expert heat map. Importing this imports matplotlib, which is slow."""

import io
import math
import textwrap
import warnings

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from radiance_hooks.formats.experts.usage import Usage

Colour = tuple[int, int, int]

OCTAVES = 3  # the scale runs from 1/8 of an even share to 8 times it
UNUSED: Colour = (0, 0, 0)
NOT_COUNTED: Colour = (200, 200, 200)
_COLD_TO_HOT = ("#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b")
_SCALE = ScalarMappable(
    LogNorm(2**-OCTAVES, 2**OCTAVES, clip=True), LinearSegmentedColormap.from_list("load", _COLD_TO_HOT, 257)
)
_DPI = 100
_MOST_LABELS = 128
# A model's name is not a formula, and a user's matplotlibrc may ask for LaTeX.
_STYLE = ("default", {"text.parse_math": False})


def colour(load: float) -> Colour:
    """The colour of an expert whose load is `load` times its layer's mean."""
    red, green, blue = _colours(np.array([load]))[0].tolist()
    return red, green, blue


def draw(layers: list[Usage], title: str, by_weight: bool) -> bytes:
    """The PNG file."""
    file = io.BytesIO()
    with style.context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box is drawn in its place
        _figure(layers, title, by_weight).savefig(file, format="png", bbox_inches="tight")
    return file.getvalue()


def _figure(layers: list[Usage], title: str, by_weight: bool) -> Figure:
    experts = max(len(layer.counts) for layer in layers)
    cells = np.full((len(layers), experts, 3), 255, np.uint8)
    for row, layer in zip(cells, layers, strict=True):
        loads = np.array(layer.shares(by_weight)) * len(layer.counts)
        row[: len(loads)] = _colours(loads) if layer.counted else NOT_COUNTED

    # The map has a whole number of pixels for each cell, and the file grows around it to hold the labels.
    width = min(experts * max(3, 1000 // experts), 1 << 14)
    height = min(len(layers) * max(14, min(40, 640 // len(layers))), 1 << 12)
    figure = Figure((width / _DPI, height / _DPI), _DPI)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(cells, aspect="auto", interpolation="nearest")
    axes.set_title(textwrap.fill(" ".join(title.split()), 110, max_lines=8), loc="left", fontsize=11)
    _label(axes, layers)
    _add_key(figure.add_axes((0, -70 / height, 300 / width, 14 / height)), by_weight)
    return figure


def _colours(loads: NDArray[np.float64]) -> NDArray[np.uint8]:
    colours = _SCALE.to_rgba(loads.clip(2**-OCTAVES), bytes=True)[:, :3]
    colours[loads == 0] = UNUSED
    return colours


def _label(axes: Axes, layers: list[Usage]) -> None:
    rows = range(0, len(layers), math.ceil(len(layers) / _MOST_LABELS))
    axes.set_yticks(rows, [" ".join(layers[row].label.split())[-60:] for row in rows], fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.set(xlabel="expert", ylabel="layer")
    if targets := next((row for row, layer in enumerate(layers) if layer.part == "draft"), 0):
        axes.axhline(targets - 0.5, color="black", linewidth=1.5)


def _add_key(axes: Axes, by_weight: bool) -> None:
    powers = range(-OCTAVES, OCTAVES + 1)
    bar = axes.figure.colorbar(_SCALE, cax=axes, orientation="horizontal")
    bar.set_ticks([2.0**p for p in powers], labels=[f"1/{2**-p}" if p < 0 else str(2**p) for p in powers])
    bar.minorticks_off()
    bar.set_label(f"{'gate weight' if by_weight else 'tokens'} / layer mean")
    others = {"unused": UNUSED, "not counted": NOT_COUNTED}
    patches = [Patch(color=f"#{bytes(fill).hex()}", label=name) for name, fill in others.items()]
    axes.legend(handles=patches, loc="center left", bbox_to_anchor=(1.05, 0.5), ncols=2, frameon=False)
