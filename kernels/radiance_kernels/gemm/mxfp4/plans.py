"""The MXFP4 GEMM's table of plans."""

from pathlib import Path

from radiance_kernels.gemm.plans import Plan as Plan
from radiance_kernels.gemm.plans import Row as Row
from radiance_kernels.gemm.plans import Table

TABLE = Path(__file__).with_name("h100.json")
PLANS = Table(TABLE)
rows_for, row_for, speed_up = PLANS.rows_for, PLANS.row_for, PLANS.speed_up
