"""Keeps the draft head's copies in step with the full head, whose weights may change while the server runs."""

from typing import TYPE_CHECKING, Any

import radiance_hooks
from radiance_hooks.hooks.draft_head import HOOK

if TYPE_CHECKING:
    from radiance_hooks.hooks.draft_head.head import DraftHead


class Upkeep:
    def __init__(self, head: "DraftHead", full: Any) -> None:
        # Ranks exchange listed rows. If a write reached only one rank, it would wait for the others for ever.
        can_refresh_alone = not head.exchanges_rows
        self._watched = [part for part in full.parameters() if can_refresh_alone and not part.is_inference()]
        self._head, self._seen = head, self._versions()

    def is_due(self) -> bool:
        """Whether the full head has changed. Torch counts writes to a parameter, also through `state_dict()`."""
        return self._versions() != self._seen

    def refresh(self) -> None:
        self._head.refresh()
        self._seen = self._versions()
        radiance_hooks.fired(HOOK, site="refresh")

    def _versions(self) -> list[int]:
        return [part._version for part in self._watched]
