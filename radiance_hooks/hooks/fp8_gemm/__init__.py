"""`fp8_gemm`: in steps of a few tokens, FP8 linears run on our GEMM instead of CUTLASS's or FlashInfer's.

Both read the same weights. `plan` binds a `Gemm` to each layer and leaves it on the layer's kernel, where `seams`
finds it.
"""

HOOK = "fp8_gemm"
