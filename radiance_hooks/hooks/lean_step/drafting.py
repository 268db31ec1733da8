"""The graphs between one verification and the next: the count of drafts, the requests' update, and the drafter."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from radiance_hooks import binding
from radiance_hooks.binding import compat
from radiance_hooks.hooks.lean_step import HOOK
from radiance_hooks.hooks.lean_step.graphs import Replay

# Other hooks wrap these to hear of every step, and a replay would not tell them.
_CALLBACKS = ("_prepare_eplb_forward", "on_multi_step_decode_begin")


def can_hold_drafter(runner: Any) -> bool:
    speculator = runner.speculator
    return (
        speculator is not None
        and runner.dp_size == 1  # or the ranks agree on the host before each pass
        and speculator.can_reuse_target_attn_metadata
        and speculator.eplb_state is None
        and not getattr(speculator, "share_mtp_topk_indices", False)
        and all(
            binding.is_reviewed(getattr(speculator, name), "draft_loop")
            for name in _CALLBACKS
            if hasattr(speculator, name)
        )
        and not compat.why_not_since_036(HOOK, "draft_loop")
    )


class DraftGraphs:
    """They read what the sampler's graph has written, so they serve only the steps in which that one is replayed."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._replays = {name: Replay[Any](f"{name}_graph", stream) for name in ("counts", "update", "draft")}
        self.forget()

    def forget(self) -> None:
        self._needs_host = False
        for replay in self._replays.values():
            replay.forget()

    def note_host_work(self) -> None:
        """The drafter has built attention metadata, or has run a layer without a full graph."""
        self._needs_host = True

    def run(self, name: str, work: Callable[[], Any], *arguments: Any) -> Any:
        if name == "draft" and self._needs_host:
            return work()
        return self._replays[name](work, _key(list(arguments)))


def _key(value: Any) -> Hashable:
    """An argument's part of the graph's key. Other types describe the steady batch, or no full graph reads them."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, list):
        return tuple(map(_key, value))
    return value if isinstance(value, int) else None
