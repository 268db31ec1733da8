"""The measured case that is most like a predicted one."""

import math
import tomllib
from pathlib import Path
from typing import Any


def cases() -> list[dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["case"]


def nearest(prediction: dict[str, Any]) -> dict[str, Any] | None:
    """A gain says nothing about another format or kind of model, or a server that lacks the hooks behind it."""
    firing = {hook["name"] for hook in prediction["hooks"] if hook["fires"]}

    def distance(case: dict[str, Any]) -> tuple[int, float]:
        return -len(case["hooks"]), abs(math.log(case["size"] / prediction["size"]))

    def is_alike(case: dict[str, Any]) -> bool:
        return all(case[key] == prediction[key] for key in ("weights", "has_experts")) and firing >= {
            *case["hooks"]
        }

    best = min(filter(is_alike, cases()), key=distance, default=None)
    return best and {key: best[key] for key in ("model", "measured_on", "hooks", "speedups")}
