"""Measures the deployments of the manual's table, and rewrites the file that `check` and the manual quote.

python benchmarks/serving.py [PRESET ...] [--trace FILE] [--out FOLDER] [OPTIONS OF bench]

Whatever a run leaves out keeps its figures, so the table can be filled piece by piece.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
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
HTTP = "--http", "--clients", "1,8"
# Only one request's decoding is timed on a conversation, so a few small graphs are enough.
ONE_REQUEST = "--max-num-seqs", "4", "--max-cudagraph-capture-size", "32"
WIDEST_LOOKUP = {"RADIANCE_HOOK_DRAFT_LOOKUP": "1"}


def command(*arguments: str, variables: Mapping[str, str] | None = None) -> dict[str, Any]:
    print("radiance-hooks", shlex.join(arguments), flush=True)
    words = [sys.executable, "-m", "radiance_hooks", *arguments]
    return json.loads(subprocess.check_output(words, env={**os.environ, **(variables or {})}))


def figures_of(report: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Tokens a second, for each load."""
    figures = {}
    for measure, ours in report["arms"][HOOKS]["times"].items():
        if measure.startswith(THROUGHPUT):
            stock = report["arms"][ours["baseline"]]["times"][measure]
            figures[measure] = {
                "stock": round(stock["tokens_per_second"]),
                "hooks": round(ours["tokens_per_second"]),
                "speed_up": round(ours["speed_up"], 2),
            }
    return figures


def case_of(preset: str, report: dict[str, Any]) -> dict[str, Any]:
    """From the report of a run over HTTP."""
    model, arguments, _ = DEPLOYMENTS[preset]
    machine = report["machine"]
    return {
        "preset": preset,
        "model": model,
        "server": command("check", preset, "--json", "--no-advice", "--", *arguments)["server"],
        "card": machine["card"],
        "measured_on": f"one {machine['card']} with vLLM {machine['vllm']} and random weights",
        "hooks": sorted(report["arms"][HOOKS]["fired"]),
        "stock_flags": sorted(report["tuned_stock"]["flags"]),
        "figures": figures_of(report),
    }


def measure(preset: str, trace: str | None, out: Path, options: Sequence[str]) -> dict[str, Any]:
    _, arguments, acceptance = DEPLOYMENTS[preset]
    bench = "bench", preset, "--json", "--stock", "tuned", "--rounds", "1", *options
    case = case_of(preset, command(*bench, *HTTP, *acceptance, f"--out={out}/http", "--", *arguments))
    if trace and case["server"]["drafter"] != "no drafter":
        replay = "--trace", trace, "--trace-tokens", "5000", f"--out={out}/trace"
        report = command(*bench, *replay, "--", *arguments, *ONE_REQUEST, variables=WIDEST_LOOKUP)
        [case["conversation"]] = figures_of(report).values()
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=", ".join(DEPLOYMENTS))
    parser.add_argument("--trace", metavar="FILE", help="a conversation for the deployments with a drafter")
    parser.add_argument("--out", type=Path, help="for bench's reports")
    chosen, options = parser.parse_known_args()
    if unknown := set(chosen.presets) - set(DEPLOYMENTS):
        parser.error(f"unknown: {', '.join(unknown)}")
    cases, out = {case["preset"]: case for case in measured.cases()}, chosen.out or Path(tempfile.mkdtemp())
    for preset in chosen.presets or DEPLOYMENTS:
        cases[preset] = cases.get(preset, {}) | measure(preset, chosen.trace, out / preset, options)
        ordered = [cases[name] for name in DEPLOYMENTS if name in cases]
        whole_file.write(measured.FILE, json.dumps(ordered, indent=1) + "\n")
    subprocess.run([sys.executable, Path(__file__).parents[1] / "scripts" / "figures.py"], check=True)


if __name__ == "__main__":
    main()
