"""The port's additions to the MTP speculator."""

from collections.abc import Callable
from typing import Any

import torch


def check_draft_dtypes(self: Any, draft: torch.nn.Module) -> None:
    if any(parameter.dtype == torch.float64 for parameter in draft.parameters()):
        raise ValueError("this accelerator has no float64")


def load_and_check(
    wrapped: Callable[..., Any], speculator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    draft = wrapped(*args, **kwargs)
    speculator.check_draft_dtypes(draft)
    return draft
