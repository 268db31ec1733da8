"""The `radiance-hooks bench` command behind each end-to-end figure in the docs, by name.

python benchmarks/serving.py [CASE ...] [OPTIONS OF bench]
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    options: str  # bench's
    variables: Mapping[str, str] = {}
    arguments: Sequence[str] = ()  # vLLM's


EVERY_BATCH = "--batch 1,8,32,64,128,256 --steps 24"
MERGED = {"RADIANCE_HOOK_GDN_MERGE": "1"}
GDN_DECODE = {"RADIANCE_HOOK_GDN_DECODE": "1"}
FP8_HEAD = {"method": "mtp", "num_speculative_tokens": 3, "draft_lm_head_quantization": "fp8"}
BEST_STOCK = shlex.join(["--stock-with", shlex.join(["--speculative-config", json.dumps(FP8_HEAD)])])
FP8_DRAFTER = shlex.join(["--try", str(Path(__file__).with_name("fp8_drafter.toml"))])
GENERIC = {"Qwen3_5ForCausalLM": "vllm.model_executor.models.qwen3_5:Qwen3_5ForCausalLM"}
CASES = {
    "mxfp4": Case("27b-mxfp4"),
    "mxfp4_busy": Case("27b-mxfp4 --layers 24 --batch 64,128,256 --steps 32"),
    "mxfp4_shares": Case("27b-mxfp4 --layers 24 --batch 1,32 --steps 32 --ablate"),
    "mxfp4_mtp": Case(f"27b-mxfp4-mtp --batch 1,4 --steps 32 {BEST_STOCK} {FP8_DRAFTER}"),
    "mxfp4_9b": Case("9b-mxfp4"),
    "fp8": Case("27b-fp8 --together 2"),
    "fp8_busy": Case(f"27b-fp8 --layers 16 {EVERY_BATCH}"),
    "bf16": Case(f"27b-bf16 --layers 12 {EVERY_BATCH}", GDN_DECODE),
    "merge_fp8": Case(f"27b-fp8 --layers 16 {EVERY_BATCH} --ablate"),
    "merge_bf16": Case(f"27b-bf16 --layers 12 {EVERY_BATCH}", GDN_DECODE | MERGED),
    "block": Case("27b-block-fp8 --layers 8"),
    "mtp": Case("27b-fp8-mtp --layers 12"),
    "compiled": Case(
        "27b-fp8 --layers 8",
        {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"},
        ("--model-class-overrides", json.dumps(GENERIC)),
    ),
    "vllm_pass": Case(
        "llama-8b-static-fp8 --layers 8 --prefill 128,2048",
        {"RADIANCE_HOOK_ATTN_QUANT": "1"},
        ("--attention-backend", "TRITON_ATTN"),  # short of Blackwell, the one that can quantise
    ),
}


def run(case: Case, options: Sequence[str]) -> int:
    command = ["bench", *shlex.split(case.options), *options, "--", "--gdn-prefill-backend", "triton"]
    command += case.arguments
    print(
        *(f"{name}={value}" for name, value in case.variables.items()), "radiance-hooks", shlex.join(command)
    )
    sys.stdout.flush()
    return subprocess.call(
        [sys.executable, "-m", "radiance_hooks", *command], env={**os.environ, **case.variables}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: fp8)")
    parser.add_argument("--rounds", default="5")
    parser.add_argument("--profile", action="store_true", help="also list each arm's kernels")
    chosen, options = parser.parse_known_args()
    if unknown := set(chosen.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    options += ["--rounds", chosen.rounds, *["--profile"] * chosen.profile]
    return max([run(CASES[name], options) for name in chosen.cases or ["fp8"]])


if __name__ == "__main__":
    sys.exit(main())
