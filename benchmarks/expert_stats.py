"""What `expert_stats` adds to a decode step, in real vLLM engines under CUDA graphs.

    python benchmarks/expert_stats.py [--experts 128]

The model has Qwen3-30B-A3B's 48 layers, with 16 of its experts by default so that both engines fit on one card.
"""

import argparse
import tempfile
import time
from pathlib import Path

from engines import Arm, Case, Comparison
from models import qwen_30b_a3b

from radiance_hooks.formats import expert_usage

PERIOD = 1  # seconds between writes: 30 times as often as by default


def case(experts: int, folder: Path) -> Case:
    options = {"DS_STATS_DIR": str(folder), "RADIANCE_HOOK_EXPERT_STATS__PERIOD": str(PERIOD)}
    arms = {"expert_stats": Arm(("expert_stats",), options)}
    return Case(qwen_30b_a3b(experts), arms, 0.5, prefills=(2048,), arguments={"moe_backend": "triton"})


def check_counts(folder: Path) -> None:
    """A timing counts only if every token was counted meanwhile."""
    time.sleep(2 * PERIOD)
    layers = expert_usage.load([folder]).layers
    if any(layer.note or not layer.served or sum(layer.counts) != 8 * layer.served for layer in layers):
        raise SystemExit("not every token was counted")
    print(f"{layers[0].tokens} tokens counted in each of {len(layers)} layers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    chosen = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Comparison("experts", case(chosen.experts, Path(folder))) as comparison,
    ):
        if refusal := comparison.refusal():
            raise SystemExit(f"refused: {refusal}")
        comparison.report(chosen.rounds)
        check_counts(Path(folder))


if __name__ == "__main__":
    main()
