"""`w4a16`: 4-bit linears and routed experts run on our GEMMs, with 16-bit activations as in stock.

When a layer's weights have arrived, `seams` has `linear` repack them and attach our GEMM, where `policy` has no
objection. The layer stays with vLLM if its weights do not fit, or if the check at load fails.
`experts` does the same for routed experts. `plan` reports what became of each layer.
"""

HOOK = "w4a16"
