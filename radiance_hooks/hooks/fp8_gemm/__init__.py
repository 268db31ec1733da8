"""`fp8_gemm`: in steps of a few tokens, FP8 linears run on our GEMM instead of CUTLASS's or FlashInfer's.

Both read the same weights. `plan` attaches a `Gemm` to each layer that qualifies.
"""

HOOK = "fp8_gemm"
