"""`mxfp4_w4a8`: MXFP4 linears take per-token FP8 activations, plain or already quantised.

`seams` puts `linear.W4A8Linear` in the place of the kernel that vLLM chose, where `policy` has no objection.
That class has `backends` pick each layer's back end when its weights arrive.
"""

HOOK = "mxfp4_w4a8"
