"""The measured deployment that is most like a predicted server. `benchmarks/serving.py` writes the file."""

import json
import math
from pathlib import Path
from typing import Any

from radiance_hooks.dry_run.cards import CARDS, Card

FILE = Path(__file__).with_suffix(".json")
# A measured gain does not carry over to a server that differs in one of these.
_DECISIVE = ("family", "weights", "experts", "drafter", "gpus")
_MINOR = "drafts", "replayssm", "images"
_LARGEST_STEP_IN_SIZE = 2


def cases() -> list[dict[str, Any]]:
    return json.loads(FILE.read_text())


def nearest(prediction: dict[str, Any], card: Card) -> dict[str, Any]:
    """The closest measured case. `differs` lists the differences, and `speedups` is None if they are decisive."""
    case = min(cases(), key=lambda each: [*map(len, _differences(each, prediction, card))])
    decisive, minor = _differences(case, prediction, card)
    found = {key: case[key] for key in ("model", "measured_on", "hooks", "stock_flags")}
    # A conversation's gain depends on its text, so only the figures over HTTP are quoted.
    speedups = {measure: figure["speed_up"] for measure, figure in case["figures"].items()}
    return found | {"differs": decisive or minor, "speedups": None if decisive else speedups}


def _differences(case: dict[str, Any], prediction: dict[str, Any], card: Card) -> tuple[list[str], list[str]]:
    theirs, ours = case["server"], prediction["server"]
    decisive, minor = (
        [f"it has {theirs[key]}, and yours has {ours[key]}" for key in keys if theirs[key] != ours[key]]
        for keys in (_DECISIVE, _MINOR)
    )
    if (growth := math.log(ours["size"] / theirs["size"], _LARGEST_STEP_IN_SIZE)) != 0:
        is_far = abs(growth) > 1
        (decisive if is_far else minor).append(
            f"yours is {'much ' * is_far}{'larger' if growth > 0 else 'smaller'}"
        )
    if card.name != case["card"]:
        is_alike = any(
            each.name == case["card"] and each.capability == card.capability for each in CARDS.values()
        )
        (minor if is_alike else decisive).append(f"yours runs on the {card.name}")
    firing = {hook["name"] for hook in prediction["hooks"] if hook["fires"]}
    if not decisive and (lacking := sorted(set(case["hooks"]) - firing)):
        decisive.append(f"yours runs without {', '.join(lacking)}")
    return decisive, minor
