"""The config of the fastest arm, as a file for `RADIANCE_HOOKS_CONFIG`."""

import os
import statistics
from typing import Any

import tomli_w

from radiance_hooks.bench import firing
from radiance_hooks.bench.job import HOOKS
from radiance_hooks.bench.process import environment_of
from radiance_hooks.bench.results import Outcome, Results
from radiance_hooks.engine import config, toml_file


def fastest(results: Results) -> Outcome:
    """The arm with the present config, unless another is faster by more than the spread between rounds."""
    rivals = [outcome for outcome in results.measured() if not (outcome.arm.arguments or outcome.arm.tuned)]
    best = min(rivals, key=Outcome.cost)
    present = next((outcome for outcome in rivals if outcome.arm.name == HOOKS), rivals[0])
    noise = statistics.mean(arm.spread(measure) for arm in (best, present) for measure in best.times)
    return best if best.cost() * (1 + noise) < present.cost() else present


def suggest(results: Results) -> str:
    """The fastest arm's config. It includes that arm's config file and variables, so it can replace them."""
    best, stock = fastest(results), results.stock
    used, defaults = config.load(os.environ if best.arm.stock else environment_of(best.arm)), config.load({})
    hooks: dict[str, Any] = toml_file.read(used.user_file).get("hooks", {}) if used.user_file else {}
    for name, hook in used.hooks.items():
        default, table = defaults.hooks.get(name), hooks.setdefault(name, {})
        if name not in firing.UNTIMED:
            table["enabled"] = hook.enabled if name in best.fired else False
        elif default is None or hook.enabled != default.enabled or "enabled" in table:
            table["enabled"] = hook.enabled
        written = table.get("options", {})
        if options := {
            key: value
            for key, value in hook.options.items()
            if key in written or default is None or value != default.options.get(key)
        }:
            table["options"] = options
    notes = [
        f"The fastest arm was {best.arm.name!a}: {stock.cost() / best.cost():.2f}x stock over all measures."
    ]
    notes.append("Name this file in RADIANCE_HOOKS_CONFIG. Variables that switch hooks still overrule it.")
    if used.user_file:
        notes.append(f"It replaces {used.user_file!a}, and belongs in the same folder.")
    tables = tomli_w.dumps({"hooks": {name: table for name, table in hooks.items() if table}})
    return "".join(f"# {note}\n" for note in notes) + "\n" + tables
