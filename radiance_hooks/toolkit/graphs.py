"""Whether the user chose the sizes of the CUDA graphs. vLLM fills the same fields with its defaults.

The answer is kept on the compilation config, and so reaches the workers with it.
"""

from typing import Any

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
