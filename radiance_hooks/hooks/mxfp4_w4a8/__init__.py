"""`mxfp4_w4a8`: MXFP4 linears take per-token FP8 activations, plain or already quantised.

`seams` gives each kernel that vLLM chooses a `linear.Mxfp4Repacker`. Where `policy` has no objection, that has
`backends` pick the layer's back end when its weights arrive.
"""

HOOK = "mxfp4_w4a8"
