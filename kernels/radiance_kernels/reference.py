"""The torch twin of each kernel, under the kernel's name and with its signature."""

from radiance_kernels.draft.candidates import spread_candidates_reference as spread_candidates
from radiance_kernels.draft.candidates import top_candidates_reference as top_candidates
from radiance_kernels.draft.coarse_pass import coarse_scores_reference as coarse_scores
from radiance_kernels.draft.exact_pass import rescore_reference as rescore
from radiance_kernels.formats.block_fp8 import block_fp8_gemm_reference as block_fp8_gemm
from radiance_kernels.formats.fp8 import fp8_gemm_reference as fp8_gemm
from radiance_kernels.formats.packed_bf16 import packed_bf16_rows_reference as packed_bf16_rows
from radiance_kernels.gdn.twins import gdn_decode_reference as gdn_decode
from radiance_kernels.gdn.twins import gdn_mixed_reference as gdn_mixed
from radiance_kernels.gdn.twins import gdn_replay_reference as gdn_replay
from radiance_kernels.gemm.mxfp4 import mxfp4_gemm_reference as mxfp4_gemm
from radiance_kernels.gemm.ops import gemm_reference as gemm
from radiance_kernels.gemm.w4a16 import w4a16_gemm_reference as w4a16_gemm
from radiance_kernels.loading.csf import csf_decode_reference as csf_decode
from radiance_kernels.loading.nvfp4 import nvfp4_dequant_reference as nvfp4_dequant
from radiance_kernels.moe.expert_count import count_experts_reference as count_experts
from radiance_kernels.moe.twins import chosen_experts_reference as chosen_experts
from radiance_kernels.moe.twins import moe_block_reference as moe_block
from radiance_kernels.producers.add_rms import add_rms_quant_reference as add_rms_quant
from radiance_kernels.producers.gate_mul import gate_mul_quant_reference as gate_mul_quant
from radiance_kernels.producers.gdn_norm import gdn_norm_quant_reference as gdn_norm_quant
from radiance_kernels.producers.grouped_conv import grouped_conv_quant_reference as grouped_conv_quant
from radiance_kernels.producers.silu_mul import silu_mul_quant_reference as silu_mul_quant
from radiance_kernels.sampling.twin import distribution_reference as distribution

__all__ = [
    "add_rms_quant",
    "block_fp8_gemm",
    "chosen_experts",
    "coarse_scores",
    "count_experts",
    "csf_decode",
    "distribution",
    "fp8_gemm",
    "gate_mul_quant",
    "gdn_decode",
    "gdn_mixed",
    "gdn_norm_quant",
    "gdn_replay",
    "gemm",
    "grouped_conv_quant",
    "moe_block",
    "mxfp4_gemm",
    "nvfp4_dequant",
    "packed_bf16_rows",
    "rescore",
    "silu_mul_quant",
    "spread_candidates",
    "top_candidates",
    "w4a16_gemm",
]
