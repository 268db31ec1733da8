"""Ray starts workers from its own environment, which may have neither our variables nor our `PYTHONPATH`."""

import os
from typing import Any

from radiance_hooks.engine import switches
from radiance_hooks.hooks.wrapping import Args, Kwargs, Wrapped


def switch_workers_on(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """vLLM sends workers nearly all of the driver's environment. With this, its plugin starts the hooks."""
    return {switches.MASTER: "1"} | wrapped(*args, **kwargs)


def copy_our_variables(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Data-parallel actors and the older executor get only the variables named here."""
    os.environ.setdefault(switches.MASTER, "1")
    return wrapped(*args, **kwargs) | {name for name in os.environ if name.startswith("RADIANCE_")}
