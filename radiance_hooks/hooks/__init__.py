"""The bundled hooks, one package or module each. None imports another."""

from radiance_hooks import moved

_IN_TOOLKIT = ("auto", "compat", "idle", "passes", "patterns", "weight_stream", "wrapping")
moved.redirect(__name__, {name: f"radiance_hooks.toolkit.{name}" for name in _IN_TOOLKIT})
moved.redirect(__name__, {"fp8_input": "radiance_hooks.linears.fp8_input"})
