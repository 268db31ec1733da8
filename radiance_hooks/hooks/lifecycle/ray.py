"""Ray starts workers from its own environment, which may have neither our variables nor our `PYTHONPATH`."""

import os
from typing import Any

from radiance_hooks.engine import runtime, switches
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

_DRIVERS_RUN = f"_{switches.RUN_ID}"


def switch_workers_on(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """vLLM sends workers nearly all of the driver's environment. With this, its plugin starts the hooks."""
    return {switches.MASTER: "1", _DRIVERS_RUN: os.environ.get(switches.RUN_ID, "")} | wrapped(
        *args, **kwargs
    )


def join_drivers_run() -> None:
    """A worker that started with the shim has made up a run id, and vLLM overwrites no variable."""
    own, drivers = os.environ.get(switches.RUN_ID), os.environ.pop(_DRIVERS_RUN, None)
    if drivers and drivers != own:
        os.environ[switches.RUN_ID] = drivers
        runtime.emit("info", "run.joined", earlier_run_id=own)


def copy_our_variables(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Data-parallel actors and the older executor get only the variables named here."""
    os.environ.setdefault(switches.MASTER, "1")
    return wrapped(*args, **kwargs) | {name for name in os.environ if name.startswith("RADIANCE_")}
