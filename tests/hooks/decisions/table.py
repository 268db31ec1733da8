"""Reads table.txt, and finds out what its rows should say.

To write today's outcomes into the table, for `git diff` to show, run this in the folder `tests`:

    python -m hooks.decisions.table [WORD ...]

With words, only the rows that have one of them in their first three columns are loaded.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from hooks.decisions.cases import HOOKS, prepare

from radiance_hooks.testing import cpu_environment

TABLE = Path(__file__).with_name("table.txt")
COLUMNS = ("weights", "family", "settings", *HOOKS, "calls")
# The table's word for each kind of reason, and what a reason of that kind must mention.
REASONS = {
    "16-bit": r"not quantised|16-bit|BF16",
    "mixed": r"in_proj_qkvz.*in_proj_ba",
    "static": r"static",
    "method": r"does not take quantised input|cannot be merged",
    "rotation": r"rotat|transform|no plain linear",
    "moe": r"router",
    "lora": r"LoRA",
    "offload": r"offload",
    "invariant": r"BATCH_INVARIANT",
    "reload": r"reload",
    "float32": r"activations are.*float32",
    "state": r"float32 state",
    "drafts": r"\d drafts",
    "packed": r"packed GDN",
    "named": r"VLLM_GDN_DECODE_KERNEL",
    "compiled": r"(?<!not )compiled",
    "graphs": r"CUDA graphs",
    "pdl": r"enable_pdl",
    "check": r"check at load",
    "card": r"NVIDIA cards",
    "opt-in": r"RADIANCE_HOOK_\w+=1",
}
SITES = ("add_rms", "silu", "gdn")


def cells(line):
    """A row's cells by column, or None for any other line."""
    parts = [cell.strip() for cell in line.split("|")]
    if line.startswith("#") or len(parts) < 3 or parts[0] == COLUMNS[0]:
        return None
    return dict(zip(COLUMNS, parts, strict=False))


def name_of(row):
    return " ".join(row[column] for column in COLUMNS[:3])


def load(rows, folder, release=None):
    """Returns the events and the result of each row, by its name. `release` is a folder with another vLLM."""
    cases = [prepare(folder, row["weights"], row["family"], row["settings"].split()) for row in rows]
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, Path(__file__).with_name("load_cases.py"), folder / "cases.json"]
    environment = cpu_environment()
    if release is not None:
        environment |= {"PYTHONPATH": str(release), "VLLM_CACHE_ROOT": str(folder / "cache")}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert child.returncode == 0, child.stderr
    loaded = {}
    for number, row in enumerate(rows):
        events = [json.loads(line) for line in (folder / f"{number}.jsonl").read_text().splitlines()]
        loaded[name_of(row)] = {"events": events} | json.loads((folder / f"{number}.json").read_text())
    return loaded


def reasons(result, hook):
    return [e["reason"] for e in result["events"] if e.get("hook") == hook and e["event"] == "hook.skipped"]


def outcome(result):
    """The cells after the first three."""
    return {hook: _decision(result, hook) for hook in HOOKS} | {"calls": _calls(result)}


def _decision(result, hook):
    events = [event for event in result["events"] if event.get("hook") == hook]
    applied = [event for event in events if event["event"] == "hook.applied" and "layers" in event]
    target, draft = (
        sum(e["layers"] for e in applied if e["model"] == model) for model in ("target", "draft")
    )
    said = "\n".join(reasons(result, hook))
    words = [word for word, pattern in REASONS.items() if re.search(pattern, said)]
    if "mixed" in words:
        words = ["mixed"]  # that reason also names both formats
    failed = any(event["event"] == "hook.failed" for event in events)
    return " ".join([f"{target}+{draft}" if draft else str(target), *words, *["FAILED"] * failed])


def _calls(result):
    if "error" in result:
        return "CRASHED with " + result["exception"]
    if (calls := result["calls"]) is None:
        return "not run"
    counts = [calls["fused_quant"].get(site, 0) for site in SITES]
    counts += [sum(calls[hook].values()) for hook in ("attn_quant", "gdn_merge", "mxfp4_w4a8")]
    return " ".join(map(str, counts))


def rewrite(words, folder):
    lines = [cells(line) or line for line in TABLE.read_text().splitlines()]
    rows = [line for line in lines if isinstance(line, dict)]
    chosen = [row for row in rows if not words or set(words) & set(name_of(row).split())]
    loaded = load(chosen, folder)
    for row in chosen:
        row |= outcome(loaded[name_of(row)])
    heading = dict(zip(COLUMNS, COLUMNS, strict=True))
    lines = [heading if isinstance(line, str) and line.startswith(COLUMNS[0]) else line for line in lines]
    widths = dict(zip(COLUMNS, (10, 7, 20, 19, 20, 17, 16, 12, 11, 0), strict=True))  # fixed, for short diffs
    with TABLE.open("w") as file:
        for line in lines:
            if isinstance(line, dict):
                line = " | ".join(cell.ljust(widths[column]) for column, cell in line.items())
            print(line.rstrip(), file=file)


if __name__ == "__main__":
    kept = Path(tempfile.mkdtemp(prefix="radiance-decisions-"))
    print(f"The event logs and tracebacks go to {kept}.")
    rewrite(sys.argv[1:], kept)
