"""Decode step, prefill and memory of stock vLLM beside the hooks, on one card in one run.

python benchmarks/serving.py [CASE ...] [--profile]
"""

import argparse
import contextlib
import sys

from engines import Arm, Case, Comparison
from models import llama_8b_static_fp8, qwen_9b, qwen_27b

FUSED = Arm(("fused_quant", "attn_quant"))
MERGED = Arm((*FUSED.hooks, "gdn_merge"))
W4A8 = Arm((*MERGED.hooks, "mxfp4_w4a8"))
DRAFTING = Arm((*W4A8.hooks, "draft_head"))
GENERIC = {"Qwen3_5ForCausalLM": "vllm.model_executor.models.qwen3_5:Qwen3_5ForCausalLM"}
CASES = {
    "fp8": Case(qwen_27b("fp8"), {"hooks": FUSED}, kv_cache_gib=8),
    "mxfp4": Case(qwen_27b("mxfp4"), {"hooks": W4A8}, kv_cache_gib=7.5, prefills=(768, 4096)),
    "mxfp4_busy": Case(qwen_27b("mxfp4", 12), {"hooks": W4A8}, kv_cache_gib=10, batches=(64, 128, 256)),
    "mxfp4_9b": Case(qwen_9b("mxfp4"), {"hooks": W4A8}, kv_cache_gib=2.5),
    "mxfp4_mtp": Case(
        qwen_27b("mxfp4"),
        {"stock, FP8 head": Arm(speculative={"draft_lm_head_quantization": "fp8"}), "hooks": DRAFTING},
        kv_cache_gib=1.5,
        drafts=3,
        batches=(1,),
        prefills=(1024,),
    ),
    "merge_fp8": Case(qwen_27b("fp8", 32), {"producers": FUSED, "and the merge": MERGED}, kv_cache_gib=4),
    "merge_bf16": Case(qwen_27b("bf16", 32), {"the merge": Arm(("gdn_merge",))}, kv_cache_gib=4),
    "block": Case(qwen_27b("block_fp8", 8), {"hooks": FUSED}),
    "compiled": Case(
        qwen_27b("fp8", 8),
        {"hooks": FUSED},
        arguments={"model_class_overrides": GENERIC},
        environment={"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"},
    ),
    "mtp": Case(
        qwen_27b("fp8", 12),
        {
            "hooks": FUSED,
            "hooks, our GDN norm": Arm(FUSED.hooks, {"RADIANCE_HOOK_FUSED_QUANT__GDN_SPECULATIVE": "1"}),
        },
        kv_cache_gib=6,
        drafts=3,
    ),
    "vllm_pass": Case(
        llama_8b_static_fp8(8),
        {"vLLM's pass": Arm(("attn_quant",))},
        kv_cache_gib=0.5,
        prefills=(128, 2048),
        arguments={"attention_backend": "TRITON_ATTN"},  # short of Blackwell, the one that can quantise
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: fp8)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list each arm's kernels")
    chosen = parser.parse_args()
    if unknown := set(chosen.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    with contextlib.ExitStack() as stack:
        comparisons = [stack.enter_context(Comparison(name, CASES[name])) for name in chosen.cases or ["fp8"]]
        refusals = [comparison.refusal() for comparison in comparisons]  # nothing is timed until all are up
        for comparison, refusal in zip(comparisons, refusals, strict=True):
            if refusal:
                print(f"\n{comparison.name}: refused: {refusal}")
            else:
                comparison.report(chosen.rounds, chosen.profile)
    return int(any(refusals))


if __name__ == "__main__":
    sys.exit(main())
