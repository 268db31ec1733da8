"""Measures the deployments of the manual's table, and rewrites the file that `check` and the manual quote.

python benchmarks/serving.py [PRESET ...] [--only steps,http,trace] [--out FOLDER] [OPTIONS OF bench]

Measures that a run leaves out keep their figures, so the table can be filled piece by piece.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from radiance_hooks import whole_file
from radiance_hooks.bench.job import HOOKS, THROUGHPUT
from radiance_hooks.dry_run import measured


class Deployment(NamedTuple):
    model: str
    arguments: Sequence[str] = ()  # vLLM's, in every arm
    acceptance: Sequence[str] = ()  # bench's option


REPLAYED = ("--use-replayssm",)
DFLASH2 = REPLAYED, ("--acceptance", "4")
DEPLOYMENTS = {
    "27b-block-fp8": Deployment("Qwen3.5-27B, Qwen's FP8"),
    "27b-block-fp8-mtp": Deployment("Qwen3.5-27B, Qwen's FP8, MTP", REPLAYED),
    "27b-block-fp8-dflash2": Deployment("Qwen3.5-27B, Qwen's FP8, DFlash2", *DFLASH2),
    "27b-autoround": Deployment("Qwen3.5-27B, INT4"),
    "27b-autoround-dflash2": Deployment("Qwen3.5-27B, INT4, DFlash2", *DFLASH2),
    "27b-nvfp4": Deployment("Qwen3.5-27B, NVIDIA's NVFP4"),
    "35b-a3b-block-fp8": Deployment("Qwen3.5-35B-A3B, Qwen's FP8"),
    "35b-a3b-block-fp8-mtp": Deployment("Qwen3.5-35B-A3B, Qwen's FP8, MTP", REPLAYED),
    "35b-a3b-block-fp8-dflash2": Deployment("Qwen3.5-35B-A3B, Qwen's FP8, DFlash2", *DFLASH2),
    "35b-a3b-gptq": Deployment("Qwen3.5-35B-A3B, INT4"),
}
RUNS = {
    "steps": "--batch 1,8,32 --steps 24 --prefill 128 --clients 0",
    "http": "--http --clients 1,8",
    "trace": "--trace {trace}",
}


def command(*arguments: str) -> dict[str, Any]:
    print("radiance-hooks", shlex.join(arguments), flush=True)
    return json.loads(subprocess.check_output([sys.executable, "-m", "radiance_hooks", *arguments]))


def figures_of(report: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Milliseconds for a step, and tokens a second for a load."""
    figures = {}
    for measure, ours in report["arms"][HOOKS]["times"].items():
        if measure.startswith(("decode step", THROUGHPUT)):
            key = "tokens_per_second" if measure.startswith(THROUGHPUT) else "median_ms"
            stock = report["arms"][ours["baseline"]]["times"][measure]
            values = {"stock": stock[key], "hooks": ours[key], "speed_up": ours["speed_up"]}
            figures[measure] = {name: round(value, 2) for name, value in values.items()}
    return figures


def updated(case: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    machine = report["machine"]
    return case | {
        "card": machine["card"],
        "measured_on": f"one {machine['card']} with vLLM {machine['vllm']} and random weights",
        "hooks": sorted(report["arms"][HOOKS]["fired"]),
        "stock_flags": sorted({*case.get("stock_flags", ()), *report["tuned_stock"]["flags"]}),
        "figures": case.get("figures", {}) | figures_of(report),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=", ".join(DEPLOYMENTS))
    parser.add_argument("--only", default=",".join(RUNS), type=lambda text: text.split(","))
    parser.add_argument("--trace", default="agent", help="a conversation, as for bench")
    parser.add_argument("--out", type=Path, help="for bench's reports")
    chosen, options = parser.parse_known_args()
    if unknown := (set(chosen.presets) - set(DEPLOYMENTS)) | (set(chosen.only) - set(RUNS)):
        parser.error(f"unknown: {', '.join(unknown)}")
    cases, out = {case["preset"]: case for case in measured.cases()}, chosen.out or Path(tempfile.mkdtemp())
    for preset in chosen.presets or DEPLOYMENTS:
        model, arguments, acceptance = DEPLOYMENTS[preset]
        server = command("check", preset, "--json", "--no-advice", "--", *arguments)["server"]
        case = cases.get(preset, {}) | {"preset": preset, "model": model, "server": server}
        for run in chosen.only:
            own = [part.format(trace=chosen.trace) for part in RUNS[run].split()]
            own += [*(acceptance if run != "trace" else ()), "--out", str(out / f"{preset}-{run}")]
            report = command("bench", preset, "--json", "--rounds", "3", *own, *options, "--", *arguments)
            cases[preset] = case = updated(case, report)
            ordered = [cases[name] for name in DEPLOYMENTS if name in cases]
            whole_file.write(measured.FILE, json.dumps(ordered, indent=1) + "\n")
    subprocess.run([sys.executable, Path(__file__).parents[1] / "scripts" / "figures.py"], check=True)


if __name__ == "__main__":
    main()
