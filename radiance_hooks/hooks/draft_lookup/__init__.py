"""`draft_lookup`: drafts copied from the request's own context, beside a model drafter.

`sizes` builds the target for more drafts than the drafter makes. In each worker, `drafter` fills the further places
with a copy. In the scheduler, `widths` decides for which requests a step verifies them.
"""

HOOK = "draft_lookup"
