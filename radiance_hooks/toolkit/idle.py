"""For a hook that learns only when the model runs that its post-load steps have nothing to do."""

from typing import Any

import radiance_hooks
from radiance_hooks.engine import runtime


def stand_idle(hook: str, reason: str, layers: int) -> None:
    """Stops counting `layers` of the layers that were set up. With none left, the hook counts as skipped."""
    radiance_hooks.skipped(hook, reason)
    if runtime.engine is not None:
        runtime.engine.ledgers[hook].idle(layers)


def leave_to_stock(hook: str, reason: str, **fields: Any) -> None:
    """Take back the one layer or model that the hook has set up, with a warning: it qualifies, but cannot serve."""
    if runtime.engine is not None:
        ledger = runtime.engine.ledgers[hook]
        ledger.left_to_stock(reason, layers=1, **fields)
        ledger.idle(1)
        ledger.nothing_applied()


def give_up(hook: str, error: Exception, **fields: Any) -> None:
    """Treats a failed check as the engine treats a post-load step's, for a hook that sets up later than those."""
    engine = runtime.engine
    if engine is not None and (engine.config.strict or hook in engine.config.require):
        engine.ledgers[hook].failure(str(error), **fields)
        raise radiance_hooks.HookError(f"the hook {hook} failed: {error}") from error
    leave_to_stock(hook, str(error), **fields)
