"""`gdn_merge`: a GDN layer's `in_proj_qkvz` and `in_proj_ba` take the time of one GEMM.

Where both have one format, `plan` moves their weights into one buffer, of which the original parameters become
views. A reload or a wake-up therefore writes to the buffer. Where `in_proj_ba` alone is 16-bit, as in most
published checkpoints, a small kernel runs it beside our GEMM for `in_proj_qkvz`.

`seams` does this ahead of vLLM's own forward pass, and hands that a `Projected` in place of its input, from which
each of the two linears takes its result.
"""

HOOK = "gdn_merge"
