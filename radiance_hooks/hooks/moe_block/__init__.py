"""`moe_block`: a mixture of experts (MoE) runs on our kernels, from its norm to its sum.

`plan` leaves a `site.Block` on each of vLLM's MoE runners that qualifies, and on the norm before it. `seams` offers
it every step.
"""

HOOK = "moe_block"
