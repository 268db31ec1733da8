"""A setting that the reviewed release did not have may change what the hooks rely on, so they stand down."""

from typing import Any

from radiance_hooks.binding import settings
from radiance_hooks.engine import runtime, scope, switches
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.drift import record
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

_KEY = "radiance_unseen_settings"  # on the compilation config, which reaches the workers with what it holds


def note_unseen(wrapped: Wrapped, arguments: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps the stage that makes vLLM's config. That changes its arguments, so they are read first."""
    version = runtime.engine and runtime.engine.version_of("vllm")
    unseen = list(settings.unseen(arguments, record.nearest(version).fields)) if version else []
    config = wrapped(*args, **kwargs)
    if unseen:
        vars(config.compilation_config)[_KEY] = unseen
    return config


def stand_down_for_unseen(engine: Engine, vllm_config: Any) -> None:
    unseen = vars(vllm_config.compilation_config).get(_KEY)
    if not unseen or engine.config.untested_vllm:
        return
    version = str(engine.version_of("vllm"))
    reason = (
        f"{', '.join(unseen)} is set, which vLLM {record.nearest(version).version} did not have. "
        f"Leave it out, or set {switches.UNTESTED}=1 to try the hooks with it"
    )
    engine.log.emit("warning", "vllm.untested", vllm=version, reason=reason)
    for name, hook in engine.config.hooks.items():
        if scope.follows_releases(hook):
            engine.stand_down(name, reason, "warning", untested=True)
