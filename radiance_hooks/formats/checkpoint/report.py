"""A surveyed checkpoint in figures: its encodings and sizes, and the hooks and memory that it needs."""

import math
from typing import Any

from radiance_hooks.formats.checkpoint import modelopt
from radiance_hooks.formats.checkpoint.memory import host_budgets
from radiance_hooks.formats.checkpoint.survey import Survey

Report = dict[str, Any]


def report(found: Survey) -> Report:
    encodings: dict[str, Report] = {}
    for scale in found.scales:
        totals = encodings.setdefault(
            scale.codec.name, {"matrices": 0, "exceptions": 0, "stored_bytes": 0, "decoded_bytes": 0}
        )
        totals["matrices"] += 1
        totals["exceptions"] += scale.parts[-1].shape[0]
        totals["stored_bytes"] += sum(part.size for part in scale.parts)
        totals["decoded_bytes"] += math.prod(scale.shape)
    tables: list[Report] = [
        {
            "name": table.name,
            "shards": len(table.shards),
            "shape": [table.rows, table.width],
            "global_scale": "per shard" if table.per_shard_scales else "one",
            "stored_bytes": sum(entry.size for entry in table.members),
            "decoded_bytes": 2 * table.rows * table.width,
        }
        for table in found.tables
    ]
    stored = sum(entry.size for entry in found.catalog.values())
    packed = stored + sum(row["decoded_bytes"] - row["stored_bytes"] for row in encodings.values())
    return {
        "files": len(found.shards),
        "tensors": len(found.catalog),
        "stored_bytes": stored,
        "encodings": encodings,
        "ple_tables": tables,
        "hooks": _hooks(found),
        "memory": {
            "weights_bytes": packed,
            "weights_with_expanded_table_bytes": packed
            + sum(row["decoded_bytes"] - row["stored_bytes"] for row in tables),
            "host_available_bytes": min((budget.available for budget in host_budgets()), default=None),
        },
    }


def _hooks(found: Survey) -> dict[str, list[str]]:
    """Each hook that this checkpoint needs, and on which vLLM."""
    declared = [recipe.get(modelopt.KEY) for _, recipe in modelopt.recipes(found.configs.values())]
    scales = set()
    for name, flat in {(scale.codec.name, scale.flat) for scale in found.scales}:
        if flat or name == "mxfp4_csf":
            scales.add(f"on every vLLM: none reads {'flat ' * flat}{name}")
        elif name not in declared:
            scales.add(f"on every vLLM: the config does not declare {name}")
        else:
            scales.add(f"before vLLM 0.34, to decode {name}")
    if any(file.parent != found.folder for file in found.shards):
        scales.add("before vLLM 0.35, and with the RunAI streamer, to find shards in a subfolder")
    tables = set()
    for table in found.tables:
        if table.per_shard_scales:
            tables.add("on every vLLM: none reads a global scale for each shard")
        elif not modelopt.declares_table(found.configs.values()):
            tables.add("on every vLLM: the config does not declare the table as NVFP4")
        else:
            tables.add("before vLLM 0.33, and on ROCm")
    return {hook: sorted(when) for hook, when in (("csf_scales", scales), ("ple_table", tables)) if when}
