"""Inductor passes for any hook. `register` one in a post-load step; docs/writing-hooks.md has an example.

This module is imported with vLLM's compiler, so it imports torch and vLLM inside its functions only.
"""

import collections
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.engine import identity, runtime
from radiance_hooks.toolkit.idle import stand_idle
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

Rewrite = Callable[[Any], int]  # edits a functional post-grad `torch.fx.Graph`, and returns its matches


@dataclass
class _Registration:
    hook: str
    site: str
    rewrite: Rewrite
    layers: int = 0
    matches: int | None = None  # in the present compilation; None until the pass has run


_registered: dict[str, _Registration] = {}


def register(hook: str, site: str, rewrite: Rewrite, *, settings: Any = None) -> None:
    """Run `rewrite` on every graph that vLLM compiles in this process, after vLLM's own fusions.

    `settings` is whatever shapes the rewrite beyond the hook's source and options, as JSON values. It enters
    the compile key. Calls with the same hook, site and settings share one pass, so every layer may ask.
    `hook.fired` reports the site with its `matches`.
    """
    if runtime.engine is None:
        raise radiance_hooks.HookError(f"{hook} registers a pass, but the hooks are not installed")
    radiance_hooks.options(hook)  # names the nearest hook if this one is unknown
    ledger = runtime.engine.ledgers[hook]
    if not ledger.hook.affects_graph:
        raise ValueError(f"{hook} registers a pass, so it must not set affects_graph = false")
    key = json.dumps([hook, site, settings], sort_keys=True)
    if not ledger.has_decided(["pass", key]):
        ledger.decided(["pass", key])
        _registered[key] = _Registration(hook, site, rewrite)
    _registered[key].layers += 1


def not_compiled(context: radiance_hooks.LoadContext) -> str | None:
    """Why no pass will see the layer of a post-load step, or None if passes will."""
    compilation = context.vllm_config.compilation_config
    path = context.name.split(".") if context.name else []
    around = [context.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    modules = around if path else context.model.modules()
    if all(getattr(module, "do_not_compile", True) for module in modules):
        return "the layer is not compiled"
    if compilation.mode.name != "VLLM_COMPILE" or compilation.backend not in ("inductor", ""):
        return "the layer is compiled without vLLM's Inductor passes"
    return None


def add_to_backend(wrapped: Wrapped, backend: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    if runtime.engine is None or not (registrations := _in_force()):
        return

    def run_all(graph: Any) -> None:
        for registration in registrations:
            registration.matches = (registration.matches or 0) + registration.rewrite(graph)

    # The key includes the folder, so Inductor reuses a cached graph only where our match counts are saved.
    key = {"hooks": identity.graph_key(runtime.engine), "folder": backend.compilation_config.local_cache_dir}
    backend.pass_manager.add(names.CallableInductorPass(run_all, names.InductorPass.hash_dict(key)))


def report_matches(wrapped: Wrapped, backend: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps one model's compilation. No pass runs on a cached graph, so the counts are kept beside it."""
    registrations = _in_force()
    for registration in registrations:
        registration.matches = None
    compiled = wrapped(*args, **kwargs)
    if not registrations:
        return compiled
    record = Path(backend.compilation_config.local_cache_dir, "radiance_passes.json")
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    cached = {"cached": True} if registrations[0].matches is None else {}
    with contextlib.suppress(OSError, ValueError):
        if cached:
            counts |= json.loads(record.read_text())
        else:
            for registration in registrations:
                counts[registration.hook][registration.site] += registration.matches or 0
            record.write_text(json.dumps(counts))
    for hook, sites in counts.items():
        for site, matches in sites.items():
            if matches:
                radiance_hooks.fired(hook, site=site, matches=matches, **cached)
        if not any(sites.values()):
            layers = sum(registration.layers for registration in registrations if registration.hook == hook)
            stand_idle(hook, "its patterns match nothing in the compiled graph", layers)
    return compiled


def _in_force() -> list[_Registration]:
    ledgers = runtime.engine.in_force() if runtime.engine is not None else ()
    return [
        registration
        for key, registration in _registered.items()
        if any(ledger.has_decided(["pass", key]) for ledger in ledgers)
    ]
