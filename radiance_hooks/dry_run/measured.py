"""The measured case that is most like a predicted one."""

import math
import tomllib
from pathlib import Path
from typing import Any


def cases() -> list[dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["case"]


def nearest(prediction: dict[str, Any]) -> dict[str, Any] | None:
    """A gain says nothing about weights in another format, or about a server that lacks the hooks behind it."""
    firing = {hook["name"] for hook in prediction["hooks"] if hook["fires"]}

    def distance(case: dict[str, Any]) -> tuple[bool, int, float]:
        other_kind = case["has_experts"] != prediction["has_experts"]
        return other_kind, -len(case["hooks"]), abs(math.log(case["size"] / prediction["size"]))

    alike = [
        case for case in cases() if case["weights"] == prediction["weights"] and firing >= {*case["hooks"]}
    ]
    best = min(alike, key=distance, default=None)
    return best and {key: best[key] for key in ("model", "measured_on", "hooks", "speedups")}
