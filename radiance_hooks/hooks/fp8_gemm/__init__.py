"""`fp8_gemm`: in CUDA graphs of a few tokens, FP8 linears run on our GEMM instead of CUTLASS's.

Both read the same weights. `plan` leaves a `site.FewTokens` on each layer's kernel, and `seams` asks it.
"""

HOOK = "fp8_gemm"
