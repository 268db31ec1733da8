"""`draft_head`: the MTP drafter gets a cheap output head of its own. See docs/draft-head.md.

`plan` qualifies the drafter as it loads. Only later does vLLM hand it the target's head; then `swap` builds a
`head.DraftHead` from that, and points the drafter at it. The target's module is only ever read.
"""

HOOK = "draft_head"
