"""Speed-ups as bars."""

import io
import itertools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from radiance_hooks.bench import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777")
_ROW = 0.3  # inches


class Bar(NamedTuple):
    ratio: float
    low: float
    high: float
    note: str
    within_noise: bool = False


def bars_of(report: dict[str, Any]) -> dict[str, dict[str, Bar]]:
    """By measure and arm. The whiskers span the arm's slowest and fastest rounds."""
    groups: dict[str, dict[str, Bar]] = {}
    arms = report["arms"]
    for measure in table.stock_of(arms)["times"]:
        for name, arm in arms.items():
            if (time := arm["times"].get(measure)) and name != time["baseline"]:
                stock = arms[time["baseline"]]["times"][measure]
                low, high = (
                    time["speed_up"] * time["median_ms"] / pick(time["rounds_ms"]) for pick in (max, min)
                )
                note = f"{table.result(stock).split()[0]} to {table.result(time)}"
                bar = Bar(time["speed_up"], low, high, note, time.get("within_noise", False))
                groups.setdefault(measure, {})[name] = bar
    return groups


def draw(title: str, groups: Mapping[str, Mapping[str, Bar]]) -> bytes:
    """The PNG file."""
    import matplotlib as mpl

    file = io.BytesIO()
    # Names are the user's: a dollar sign is no formula, and a letter that the font lacks is no cause for alarm.
    with mpl.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure(title, groups).savefig(file, format="png", dpi=110, bbox_inches="tight", pad_inches=0.2)
    return file.getvalue()


def figure(title: str, groups: Mapping[str, Mapping[str, Bar]]) -> "Figure":
    """A difference that is within noise has a hollow bar, and no ratio."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    names = dict.fromkeys(name for group in groups.values() for name in group)
    colours = dict(zip(names, itertools.cycle(_COLOURS), strict=False))
    height = sum(len(group) + 0.5 for group in groups.values())
    drawing = Figure(figsize=(5, _ROW * height))
    axes = drawing.add_axes((0, 0, 1, 1))
    row, ticks = 0.75, []
    for group in groups.values():
        ticks.append(row + (len(group) - 1) / 2)
        for name, bar in group.items():
            whiskers = [[abs(bar.ratio - bar.low)], [abs(bar.high - bar.ratio)]]
            colour = colours[name]
            axes.barh(
                row, bar.ratio, xerr=whiskers, color=colour, edgecolor=colour, fill=not bar.within_noise
            )
            verdict = table.WITHIN_NOISE if bar.within_noise else f"{bar.ratio:.2f}x"
            axes.text(1.02, row, f"{verdict}, {bar.note}", transform=axes.get_yaxis_transform(), va="center")
            row += 1
        row += 0.5
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(ticks, list(groups))
    axes.set(ylim=(height, 0), xlabel="speed against the faster stock arm: longer is faster")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize="medium", pad=12)
    patches = [Patch(color=colour) for colour in colours.values()]
    below = -0.55 / (_ROW * height)
    axes.legend(patches, list(colours), loc="upper left", bbox_to_anchor=(0, below), frameon=False)
    return drawing
