"""`fused_sampler`: penalties, temperature, top-k, top-p, min-p, the draw and the rejection of drafts in our kernels.

`plan` leaves a `routes.Routes` on a sampler that qualifies, and `seams` sends the steps that it can serve through it.
"""

HOOK = "fused_sampler"
