"""`radiance-hooks list`"""

import json

from radiance_hooks.cli.output import JsonFlag, load_config, print_json, print_table
from radiance_hooks.engine import config, untested, versions
from radiance_hooks.engine.schema import Config, Hook


def list_hooks(as_json: JsonFlag = False) -> None:
    """Show every hook, on or off, and which file or variable decided that."""
    loaded = load_config()
    hooks, misfits = loaded.hooks.values(), untested.misfits(loaded, versions.installed("vllm"))
    if as_json:
        fields = ("name", "enabled", "decided_by", "defined_in", "summary", "options", "requires")
        print_json(
            [
                {key: getattr(h, key) for key in fields} | {"stands_down": _obstacle(h, loaded, misfits)}
                for h in hooks
            ]
        )
        return
    rows = []
    for hook in hooks:
        notes = [
            hook.summary,
            ", ".join(f"{key} = {json.dumps(v, default=str)}" for key, v in hook.options.items()),
        ]
        if hook.enabled and (obstacle := _obstacle(hook, loaded, misfits)):
            notes.append(f"Skipped here: {obstacle}")
        source = "bundled hooks.toml" if hook.decided_by == str(config.BUNDLED) else hook.decided_by
        state = {True: "on", False: "off", "auto": "auto"}[hook.enabled]
        rows.append((hook.name, state, source, "\n".join(filter(None, notes))))
    print_table(("Hook", "State", "Decided by", "What it does"), rows)


def _obstacle(hook: Hook, loaded: Config, misfits: untested.Misfits) -> str | None:
    return untested.why_off(loaded, hook, misfits) or loaded.lacking(hook)
