"""`compile_key`: vLLM's cache key holds no source, so a stock graph would be replayed under hooks.

A cached graph also runs none of our Python. What fired while it was traced is therefore kept in a file
beside it, and announced when the graph is loaded.
"""

import json
from pathlib import Path
from typing import Any

import radiance_hooks
from radiance_hooks.engine import identity, ledger, runtime
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def add_factor(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    factors = wrapped(*args, **kwargs)
    key = _key()
    if key is None:
        radiance_hooks.skipped("compile_key", "no graph hook is in force, so the key is stock's")
        return factors
    radiance_hooks.fired("compile_key", key=key)
    return factors | {"radiance_hooks": key}


def record_firings(wrapped: Wrapped, model: Any, args: Args, kwargs: Kwargs) -> Any:
    with ledger.recording() as firings:
        compiled = wrapped(*args, **kwargs)
    graph = getattr(model, "_aot_compilation_path", None)
    if graph is not None and _key() is not None:
        in_graph = [[hook, key, fields] for (hook, key), fields in firings.items() if _affects_graph(hook)]
        try:  # vLLM saves the graph after this returns, so a graph never has half a record
            _record_of(graph).parent.mkdir(parents=True, exist_ok=True)
            _record_of(graph).write_text(json.dumps(in_graph, default=str))
        except OSError as error:
            radiance_hooks.skipped("compile_key", f"the graph will be compiled again next time: {error}")
    return compiled


def replay_firings(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    if runtime.engine is None or _key() is None:
        return wrapped(*args, **kwargs)
    try:
        firings = json.loads(_record_of(argument(args, kwargs, 1, "aot_compilation_path")).read_text())
    except (OSError, ValueError):
        return None  # nothing says what this graph holds: compile afresh
    compiled = wrapped(*args, **kwargs)
    for hook, key, fields in firings if compiled is not None else ():
        runtime.engine.ledgers[hook].fired(key, fields | {"cached": True})
    return compiled


def _key() -> str | None:
    return identity.graph_key(runtime.engine) if runtime.engine is not None else None


def _affects_graph(hook: str) -> bool:
    return runtime.engine is not None and runtime.engine.config.hooks[hook].affects_graph


def _record_of(graph: str) -> Path:
    return Path(f"{graph}.radiance.json")
