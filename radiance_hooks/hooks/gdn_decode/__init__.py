"""`gdn_decode`: a GDN layer's convolution and recurrence run on our kernels, in steps that only decode.

`plan` leaves a `site.Decoder` on each layer that qualifies, and `seams` offers it every step. `many_drafts` lifts
vLLM's limit on the drafts that ReplaySSM verifies.
"""

HOOK = "gdn_decode"
