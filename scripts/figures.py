"""Rewrites the table and the chart of docs/performance.md, and the README's table, from the measured figures."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parent.parent
sys.path.insert(0, str(ROOT))  # this checkout, whichever is installed

from radiance_hooks.bench import chart  # noqa: E402
from radiance_hooks.dry_run import measured  # noqa: E402

Case = dict[str, Any]
COLUMNS = {
    "tokens a second, 1 client": "1 client",
    "tokens a second, 8 clients": "8 clients",
    "conversation": "Coding conversation",
}
_GENERATED = re.compile(r"(?s)(?<=<!-- From scripts/figures.py. -->\n).*?(?=<!-- End of the figures. -->)")


def headlines(cases: Sequence[Case]) -> str:
    return _table(cases, "{speed_up:.2f}x")


def in_full(cases: Sequence[Case]) -> str:
    flags: dict[str, list[str]] = {}
    for case in cases:
        for flag in case["stock_flags"]:
            flags.setdefault(flag, []).append(f"*{case['model']}*")
    where = {
        flag: "every row" if len(rows) == len(cases) else "; ".join(rows) for flag, rows in flags.items()
    }
    named = "".join(f"- Stock has `{flag}` for {rows}.\n" for flag, rows in where.items())
    return f"{_table(cases, '{stock:g} / {hooks:g} **{speed_up:.2f}x**')}{named}\n"


PAGES: dict[Path, Callable[[Sequence[Case]], str]] = {
    ROOT / "README.md": headlines,
    ROOT / "docs" / "performance.md": in_full,
}


def refreshed(page: Path) -> str:
    text, count = _GENERATED.subn(lambda _: PAGES[page](measured.cases()), page.read_text())
    if count != 1:
        raise SystemExit(f"{page} needs one place for the figures")
    return text


def _row(case: Case) -> dict[str, dict[str, float] | None]:
    """Each column's figure, if the case has it."""
    return {title: (case | case["figures"]).get(key) for key, title in COLUMNS.items()}


def _table(cases: Sequence[Case], cell: str) -> str:
    rows = [["Deployment", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    for case in cases:
        rows.append([case["model"], *(cell.format(**each) if each else "" for each in _row(case).values())])
    return "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n"


def _chart(cases: Sequence[Case]) -> bytes:
    def bar(figure: dict[str, float]) -> chart.Bar:
        ratio = figure["speed_up"]
        return chart.Bar(ratio, ratio, ratio, f"{figure['stock']:g} to {figure['hooks']:g} tokens a second")

    groups = {case["model"]: {title: bar(it) for title, it in _row(case).items() if it} for case in cases}
    return chart.draw(f"Against tuned stock, on {cases[0]['measured_on']}", groups)


if __name__ == "__main__":
    for file in PAGES:
        file.write_text(refreshed(file))
    (ROOT / "docs" / "performance.png").write_bytes(_chart(measured.cases()))
