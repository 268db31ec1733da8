"""The `radiance-hooks bench` command behind each end-to-end figure in the docs, by name.

python benchmarks/serving.py [CASE ...] [OPTIONS OF bench] [-- ARGUMENTS OF vLLM]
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

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.testing.server import model_classes


class Case(NamedTuple):
    options: str  # bench's
    variables: Mapping[str, str] = {}
    arguments: Sequence[str] = ()  # vLLM's


EVERY_BATCH = "--batch 1,8,32,64,128,256 --steps 24 --clients 0"
BUSY = "--batch 64,128,256 --steps 24 --prefill 4096 --clients 0"
SHORT = "--prefill 128,2048 --clients 0"
SHORT_CONTEXT = ("--max-model-len", "2200", "--max-num-batched-tokens", "2048")
PAIR = "--together 2"  # two arms are known to fit in 80 GB, so they can start side by side
ALONE = "--together 1"
MERGED = {"RADIANCE_HOOK_GDN_MERGE": "1"}
GDN_DECODE = {"RADIANCE_HOOK_GDN_DECODE": "1"}
WITH_HUMMING = shlex.join(["--stock-with", "--linear-backend humming"])
PACKED = {"RADIANCE_HOOK_PACKED_BF16": "1"}
FP8_HEAD = {"method": "mtp", "num_speculative_tokens": 3, "draft_lm_head_quantization": "fp8"}
BEST_STOCK = shlex.join(["--stock-with", shlex.join(["--speculative-config", json.dumps(FP8_HEAD)])])
FP8_DRAFTER = shlex.join(["--try", str(Path(__file__).with_name("fp8_drafter.toml"))])
FLAG = {"max_prefill_cudagraph_capture_tokens": 4096}
WITH_GRAPHS = shlex.join(["--stock-with", shlex.join(["-cc", json.dumps(FLAG)])])
SMALL_STEPS = ("--max-num-batched-tokens", "2048")
FEW_GRAPHS = ("--cudagraph-capture-sizes", "1", "2", "4", "8", "32", "128")
BUSY_GRAPHS = ("--cudagraph-capture-sizes", "1", "64", "128", "256")
LENGTHS = "128,513,1025,1281,1537,1665,1793,1921,2049,2561,3073,4097,5121,6145,7169,8192"  # most pad badly
SWEEP = f"--batch 1 --prefill {LENGTHS} --clients 0 {PAIR}"
CASES = {
    "moe_122b": Case(
        f"122b-a10b-block-fp8 --layers 24 --batch 1,4,8 --prefill 128 --clients 0 {ALONE}",
        arguments=(*FEW_GRAPHS, "--max-model-len", "512", "--max-num-batched-tokens", "512"),
    ),
    "bf16_9b": Case(f"9b-bf16 {WITH_GRAPHS} {PAIR}"),
    "sweep_moe": Case(f"35b-a3b-block-fp8 --layers 8 {SWEEP}"),
    "sweep_bf16": Case(f"9b-bf16 --layers 8 {SWEEP}"),
    "sweep_fp8": Case(f"27b-fp8 --layers 8 {SWEEP}"),
    "block_busy": Case(f"27b-block-fp8 --layers 16 {BUSY} {PAIR}"),
    "block_shares": Case("27b-block-fp8 --layers 16 --batch 1,32 --steps 32 --clients 0 --ablate"),
    "mxfp4": Case(f"27b-mxfp4 {PAIR}"),
    "mxfp4_bf16_ba": Case(f"27b-mxfp4-bf16-ba {PAIR}"),
    "mxfp4_busy": Case(f"27b-mxfp4 --layers 24 {BUSY} {PAIR}"),
    "mxfp4_shares": Case("27b-mxfp4 --layers 24 --batch 1,32 --steps 32 --clients 0 --ablate"),
    "mxfp4_mtp": Case(f"27b-mxfp4-mtp --batch 1,4 --steps 32 --clients 0 {BEST_STOCK} {FP8_DRAFTER}"),
    "mxfp4_9b": Case(f"9b-mxfp4 {PAIR}"),
    "int4": Case(f"27b-autoround {PAIR}"),
    "int4_humming": Case(
        f"27b-autoround --batch 1,8 --prefill 4096 --clients 0 {WITH_HUMMING} --together 3",
        arguments=FEW_GRAPHS,
    ),
    "int4_busy": Case(f"27b-autoround --layers 16 {BUSY} {PAIR}", arguments=BUSY_GRAPHS),
    "int4_zeros": Case(f"27b-awq {PAIR}"),
    "int4_zeros_busy": Case(f"27b-awq --layers 12 {BUSY} {PAIR}", arguments=BUSY_GRAPHS),
    "int4_moe": Case(f"35b-a3b-autoround {PAIR}"),
    "int4_moe_busy": Case(f"35b-a3b-autoround --layers 12 {BUSY} {PAIR}", arguments=BUSY_GRAPHS),
    "nvfp4": Case(f"27b-nvfp4 {PAIR}"),
    "nvfp4_all": Case(f"27b-nvfp4-all {PAIR}"),
    "nvfp4_moe": Case(f"35b-a3b-nvfp4 {PAIR}"),
    "nvfp4_moe_busy": Case(f"35b-a3b-nvfp4 --layers 12 {BUSY} {PAIR}", arguments=BUSY_GRAPHS),
    "nvfp4_busy": Case(f"27b-nvfp4 --layers 12 {BUSY} {PAIR}", arguments=BUSY_GRAPHS),
    "fp8": Case(f"27b-fp8 {ALONE}"),
    "fp8_bf16_gdn": Case(f"27b-fp8-bf16-gdn --layers 32 {PAIR}"),
    "fp8_busy": Case(f"27b-fp8 --layers 16 {EVERY_BATCH} {PAIR}"),
    "bf16": Case(f"27b-bf16 --layers 12 {EVERY_BATCH} {PAIR}", GDN_DECODE),
    "merge_fp8": Case(f"27b-fp8 --layers 16 {EVERY_BATCH} --ablate"),
    "merge_bf16": Case(f"27b-bf16 --layers 12 {EVERY_BATCH} {PAIR}", GDN_DECODE | MERGED),
    "packed": Case(f"27b-bf16 --prefill 128,4096 --clients 0 {ALONE}", PACKED, FEW_GRAPHS),
    "packed_9b": Case(f"9b-bf16 {PAIR}", PACKED),
    "packed_busy": Case(f"9b-bf16 --layers 16 {BUSY} --prefill 2048 {PAIR}", PACKED, BUSY_GRAPHS),
    "mtp": Case(f"27b-fp8-mtp --layers 12 {PAIR}"),
    "qwen3_block": Case(f"qwen3-8b-block-fp8 {SHORT} {PAIR}", arguments=SHORT_CONTEXT),
    "llama_static": Case(f"llama-8b-static-fp8 {SHORT} {PAIR}", arguments=SHORT_CONTEXT),
    "compiled": Case(
        f"27b-fp8 --layers 24 {SHORT} {PAIR}",
        {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"},
        (*SHORT_CONTEXT, *model_classes("generic")),
    ),
    "vllm_pass": Case(
        f"llama-8b-static-fp8 --layers 8 --prefill 128,2048 --clients 0 {PAIR}",
        {"RADIANCE_HOOK_ATTN_QUANT": "1"},
        ("--attention-backend", "TRITON_ATTN"),  # short of Blackwell, the one that can quantise
    ),
}
# Each preset is a case too, cut to four layers. Each batch has a graph, with three drafts and without.
SURVEY = f"--layers 4 --batch 1,32 --steps 24 --prefill 4096 --clients 0 {PAIR}"
SURVEY_GRAPHS = ("--cudagraph-capture-sizes", "1", "4", "32", "128")
CASES |= {name: Case(f"{name} {SURVEY}", arguments=SURVEY_GRAPHS) for name in PRESETS}
# The figures of all these cases have greedy decode steps, default stock and no fixed acceptance of drafts.
GREEDY = "--sampling greedy --load-sampling temperature --stock default --acceptance 0"
CASES = {name: case._replace(options=f"{case.options} {GREEDY}") for name, case in CASES.items()}
STEPS = "--steps 24 --clients 0 --stock default --sampling qwen --sampling greedy"
FOUR_BIT = f"{STEPS} --prefill 128 {PAIR}"
CASES |= {
    "block": Case(f"27b-block-fp8 {STEPS} {ALONE}"),
    "moe": Case(f"35b-a3b-block-fp8 {STEPS} --sampling temperature {ALONE}"),
    "int4_steps": Case(f"27b-autoround {FOUR_BIT}", arguments=FEW_GRAPHS),
    "nvfp4_steps": Case(f"27b-nvfp4 {FOUR_BIT}", arguments=FEW_GRAPHS),
    "nvfp4_all_steps": Case(f"27b-nvfp4-all {FOUR_BIT}", arguments=FEW_GRAPHS),
    "block_http": Case(f"27b-block-fp8 --http --clients 8 --stock default {PAIR}"),
    "moe_http": Case(f"35b-a3b-block-fp8 --http --clients 1,8 --stock tuned {ALONE}"),
    "tiny": Case(
        "tiny-bf16 --batch 1,8 --prefill 128 --clients 0 --sampling qwen --sampling temperature"
        f" --sampling temperature=0.7,top_p=0.9 {PAIR}"
    ),
}
DRAFTS = "--steps 24 --prefill 128 --clients 0 --stock tuned"
DFLASH2 = f"{DRAFTS} --acceptance 4"
REPLAYED = ("--use-replayssm", *SMALL_STEPS, "--cudagraph-capture-sizes")
NOT_REPLAYED = "--stock-with=--no-use-replayssm"
CASES |= {
    "dflash2": Case(
        f"27b-block-fp8-dflash2 {DFLASH2} {FP8_DRAFTER} {ALONE}", arguments=(*REPLAYED, "8", "64", "256")
    ),
    "dflash2_long": Case(
        f"27b-block-fp8-dflash2 --batch 1 --context 64000 {DFLASH2} {ALONE}", arguments=(*REPLAYED, "8")
    ),
    "int4_dflash2": Case(
        f"27b-autoround-dflash2 --batch 1 {DFLASH2} {FP8_DRAFTER} {PAIR}", arguments=(*REPLAYED, "8")
    ),
    "block_mtp": Case(
        f"27b-block-fp8-mtp --batch 1,8 {DRAFTS} {NOT_REPLAYED} {ALONE}",
        arguments=(*REPLAYED, "1", "4", "8", "32"),
    ),
    "moe_mtp": Case(
        f"35b-a3b-block-fp8-mtp --batch 1,8 {DRAFTS} {NOT_REPLAYED} {ALONE}",
        arguments=(*REPLAYED, "1", "4", "8", "32"),
    ),
    "moe_dflash2": Case(
        f"35b-a3b-block-fp8-dflash2 --batch 1,8 {DFLASH2} {NOT_REPLAYED} {ALONE}",
        arguments=(*REPLAYED, "8", "64"),
    ),
    "replayssm": Case(f"27b-block-fp8 --batch 64 {DRAFTS} {ALONE}", arguments=(*REPLAYED, "64")),
    "moe_busy": Case(
        f"35b-a3b-block-fp8 --batch 32,64,128 --steps 24 --prefill 1024,4096 --clients 64 --stock tuned {ALONE}"
    ),
}


def run(case: Case, options: Sequence[str], arguments: Sequence[str] = ()) -> int:
    command = ["bench", *shlex.split(case.options), *options, "--", *case.arguments, *arguments]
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
    parser.add_argument("--out", help="a new folder. With several cases, each gets a folder inside it.")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    chosen, options = parser.parse_known_args(sys.argv[1:split])
    if unknown := set(chosen.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    options += ["--rounds", chosen.rounds, *["--profile"] * chosen.profile]
    names, codes = chosen.cases or ["fp8"], []
    for name in names:
        out = ["--out", str(Path(chosen.out, name * (len(names) > 1)))] if chosen.out else []
        codes.append(run(CASES[name], [*options, *out], sys.argv[split + 1 :]))
    return max(codes)


if __name__ == "__main__":
    sys.exit(main())
