"""`draft_head`: an MTP or DFlash drafter gets a cheap output head of its own. See docs/draft-head.md.

`plan` qualifies the drafter as it loads. Only later does vLLM hand it the target's head; then `swap` builds a
`head.DraftHead` from that, has `load_check` try its kernels, and points the drafter at it once all ranks have one.
`self_check` watches it while it serves. The target's module is only ever read.
"""

HOOK = "draft_head"
