"""`gdn_merge`: a GDN layer's `in_proj_qkvz` and `in_proj_ba` run as one GEMM.

After loading, `plan` moves both weights into one buffer, of which the original parameters become views. A
reload or a wake-up therefore writes to the buffer. `seams` runs the GEMM ahead of vLLM's own forward pass, and
hands that a `Projected` in place of its input, from which each of the two linears takes its columns.
"""

HOOK = "gdn_merge"
