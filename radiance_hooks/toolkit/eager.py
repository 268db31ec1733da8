"""What follows from a model that vLLM does not compile."""

from typing import Any

import radiance_hooks
from radiance_hooks.engine.schema import COMPILE_KEY


def note_if_eager(model: Any) -> None:
    """Without compilation there is no cache to protect, so it is no fault that `compile_key` does not fire."""
    if all(getattr(module, "do_not_compile", True) for module in model.modules()):
        radiance_hooks.skipped(COMPILE_KEY, "the model is not compiled")
