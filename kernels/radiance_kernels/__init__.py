"""Triton kernels as `torch.library` ops. `radiance_kernels.reference` has a torch twin of each.

- A row that shares one scale or one norm is held in registers. Above about 50,000 columns it spills and runs slower.
- In float16, an expert's result may pass 65,504 before the router's weight is applied, and so may an activation
  that is quantised to FP8. Any other activation overflows there, as in vLLM.
- Scales are neither padded for TMA nor packed, as DeepGEMM needs them on Blackwell.
- `compute-sanitizer`'s racecheck reports a hazard in the MXFP4 GEMM, on the byte with which Triton dispatches
  specialised warps. A barrier lies between those accesses in the machine code.
"""

from radiance_kernels.common.support import unsupported_reason
from radiance_kernels.common.tiling import TOKEN_BUCKETS
from radiance_kernels.draft.candidates import spread_candidates, top_candidates
from radiance_kernels.draft.coarse_pass import coarse_scores
from radiance_kernels.draft.exact_pass import rescore
from radiance_kernels.formats.block_fp8 import block_fp8_gemm
from radiance_kernels.formats.fp8 import fp8_gemm
from radiance_kernels.gdn import gdn_decode
from radiance_kernels.gemm.mxfp4 import mxfp4_gemm
from radiance_kernels.gemm.w4a16 import w4a16_gemm
from radiance_kernels.loading.csf import csf_decode
from radiance_kernels.loading.nvfp4 import nvfp4_dequant
from radiance_kernels.moe.expert_count import count_experts
from radiance_kernels.producers.add_rms import add_rms_quant
from radiance_kernels.producers.gate_mul import gate_mul_quant
from radiance_kernels.producers.gdn_norm import gdn_norm_quant
from radiance_kernels.producers.grouped_conv import grouped_conv_quant
from radiance_kernels.producers.silu_mul import silu_mul_quant

__all__ = [
    "TOKEN_BUCKETS",
    "add_rms_quant",
    "block_fp8_gemm",
    "coarse_scores",
    "count_experts",
    "csf_decode",
    "fp8_gemm",
    "gate_mul_quant",
    "gdn_decode",
    "gdn_norm_quant",
    "grouped_conv_quant",
    "mxfp4_gemm",
    "nvfp4_dequant",
    "rescore",
    "silu_mul_quant",
    "spread_candidates",
    "top_candidates",
    "unsupported_reason",
    "w4a16_gemm",
]
