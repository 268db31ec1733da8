"""What further CUDA graphs depend on: spare memory, and that the user has not chosen the sizes.

vLLM fills the user's fields with its defaults, so the choice is noted on the compilation config. It reaches the
workers with that.
"""

from typing import Any

SPARE_MEMORY = 0.1  # of the card: for the activations, vLLM's graphs and ours
_KEY = "radiance_sizes_are_chosen"
_FIELDS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def note_choice(compilation_config: Any) -> None:
    """Call this before the defaults are filled in. The first call counts."""
    held = vars(compilation_config)
    held.setdefault(_KEY, any(held.get(name) is not None for name in _FIELDS))


def sizes_are_chosen(compilation_config: Any) -> bool:
    """A config that was made without the hooks counts as chosen."""
    return vars(compilation_config).get(_KEY, True)
