"""ReplaySSM with drafts: the runner moves the rings' cursors on after every step, also after a quiet one."""

from collections.abc import Callable
from typing import Any

from radiance_hooks import noop


def commit_quietly(state: Any, note_accepted: Callable[[], object], batch: Any, lengths: Any) -> None:
    """In place of `postprocess_state`. No cache block ends in a quiet step, so no state needs saving."""
    context = state._mamba_ctx
    rings, materialise = context.replayssm, context.replayssm.materialize
    try:
        state._use_replayssm_trackers, rings.materialize = False, noop
        note_accepted()
        if state.prefix_caching:
            context.num_accepted_tokens_snapshot.copy_(state.num_accepted_tokens_gpu)
        state._use_replayssm_trackers, state._replayssm_query_start_loc = True, batch.query_start_loc
        state._publish_replayssm_trackers(batch.idx_mapping, lengths)
    finally:
        state._use_replayssm_trackers, rings.materialize = True, materialise
