"""The 4-bit GEMM's tables of plans. INT4 is tuned with groups of 128, and FP4 as NVFP4."""

from pathlib import Path

from radiance_kernels.gemm.plans import Table
from radiance_kernels.gemm.w4a16.layout import Weights

INT4, FP4 = (Table(Path(__file__).with_name(f"h100-{name}.json")) for name in ("int4", "fp4"))


def table_for(weights: Weights) -> Table:
    return INT4 if weights.row_scale is None else FP4
