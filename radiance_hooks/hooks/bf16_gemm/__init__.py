"""`bf16_gemm`: in steps of a few tokens, the output head and a drafter's 16-bit linears run on our GEMM.

It reads the weights where vLLM keeps them, so whatever else reads or writes them still can.
"""

HOOK = "bf16_gemm"
