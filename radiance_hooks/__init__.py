"""Hooks for stock vLLM. Every interpreter imports this file at start-up, so the API loads on first use.

PYTEST_DONT_REWRITE: the shim imports this package before pytest could, and pytest would warn of that.
"""

__version__ = "0.2.0"
__all__ = [
    "ConfigError",
    "HookError",
    "HookStatus",
    "KernelError",
    "LoadContext",
    "enabled",
    "fired",
    "install",
    "noop",
    "options",
    "skipped",
    "status",
    "uninstall",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from radiance_hooks.engine.api import (
        ConfigError,
        HookError,
        HookStatus,
        KernelError,
        LoadContext,
        enabled,
        fired,
        install,
        options,
        skipped,
        status,
        uninstall,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from radiance_hooks.engine import api

        globals()[name] = value = getattr(api, name)
        return value


def noop(*args: object, **kwargs: object) -> None:
    """A ready replacement: takes anything and does nothing."""
