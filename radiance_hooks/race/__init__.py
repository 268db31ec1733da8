"""The race at load: our kernels against vLLM's own, on the card that serves. See docs/cards.md.

`contest` runs one race or recalls its outcome, `timing` times a call, and `store` keeps outcomes for later starts.
"""

from typing import Any

results: dict[str, dict[str, Any]] = {}  # for the verdict and the metrics, by the name of the race
