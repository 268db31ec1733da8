"""What `expert_stats` adds to a decode step: `radiance-hooks bench`, and a check that every token was counted.

    python benchmarks/expert_stats.py [--experts 128]

The model has Qwen3-30B-A3B's 48 layers, with 16 of its experts by default so that both engines fit on one card.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from radiance_hooks.formats.experts import usage

PERIOD = "1"  # seconds between writes: 30 times as often as by default


def check_counts(folder: Path) -> None:
    layers = usage.load([folder]).layers
    if any(layer.note or not layer.served or sum(layer.counts) != 8 * layer.served for layer in layers):
        raise SystemExit("not every token was counted")
    print(f"{layers[0].tokens} tokens counted in each of {len(layers)} layers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--rounds", default="5")
    chosen = parser.parse_args()
    arguments = "--moe-backend", "triton", "--hf-overrides", json.dumps({"num_experts": chosen.experts})
    with tempfile.TemporaryDirectory() as folder:
        variables = {"RADIANCE_HOOK_EXPERT_STATS__DIR": folder, "RADIANCE_HOOK_EXPERT_STATS__PERIOD": PERIOD}
        bench = [sys.executable, "-m", "radiance_hooks", "bench", "30b-a3b", "--prefill", "2048"]
        bench += ["--rounds", chosen.rounds, "--", *arguments]
        subprocess.run(bench, env=os.environ | variables, check=True)
        check_counts(Path(folder))


if __name__ == "__main__":
    main()
