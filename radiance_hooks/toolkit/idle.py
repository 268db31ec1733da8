"""For a hook that learns only when the model runs that its post-load steps have nothing to do."""

import radiance_hooks
from radiance_hooks.engine import runtime


def stand_idle(hook: str, reason: str, layers: int) -> None:
    """Take back `layers` of those that the steps set up. With none left, the hook counts as skipped."""
    radiance_hooks.skipped(hook, reason)
    if runtime.engine is not None:
        runtime.engine.ledgers[hook].idle(layers)
