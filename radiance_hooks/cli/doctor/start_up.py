"""Would a Python started from this environment load the hooks? A real child process is asked."""

import json
import os
import subprocess
import sys
from importlib import metadata

from radiance_hooks import boot
from radiance_hooks.engine import switches
from radiance_hooks.engine.drift.finding import Finding
from radiance_hooks.engine.errors import ConfigError

_PROBE = """
import json, sys
loaded = any(type(finder).__module__ == "radiance_hooks.engine.finder" for finder in sys.meta_path)
print("\\n" + json.dumps([loaded, getattr(sys.modules.get("sitecustomize"), "__file__", None)]))
"""


def check() -> Finding:
    try:
        master = switches.flag(os.environ, switches.MASTER)
    except ConfigError:
        master = None  # the config check reports it
    if master is False:
        return Finding("error", "start-up", "", "RADIANCE_HOOKS=0 switches everything off")
    shim, path = boot.shim_folder(), os.environ.get("PYTHONPATH", "")
    is_on_path = os.path.realpath(shim) in [
        os.path.realpath(entry) for entry in path.split(os.pathsep) if entry
    ]
    # Where nothing switches the hooks on, the question is whether `run` would.
    environment = os.environ | ({} if is_on_path or master else {"PYTHONPATH": boot.shim_first(path)})
    child = subprocess.run(
        [sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True, errors="replace"
    )
    if child.returncode:
        return Finding("error", "start-up", "", f"Python does not start: {child.stderr.strip()[-500:]}")
    loaded, other = json.loads(child.stdout.splitlines()[-1])
    if loaded and (is_on_path or master):
        return Finding("ok", "start-up", "", "our sitecustomize loads")
    if loaded:
        return Finding(
            "ok", "start-up", "", "the hooks are off in this shell, and load under `radiance-hooks run --`"
        )
    if master:
        return _check_plugin()
    if other and os.path.dirname(os.path.realpath(other)) != os.path.realpath(shim):  # noqa: PTH120
        problem = f"{other} hides ours. Put {shim} first on PYTHONPATH: ours then runs the other too"
        problem += (
            ". As it is, the hooks start only with vLLM's plugins, and only if this package is installed"
        )
    else:
        problem = child.stderr.strip()[-500:] or "Python did not run it"
    return Finding("error", "start-up", "", f"our sitecustomize would not load: {problem}")


def _check_plugin() -> Finding:
    allowed = os.environ.get("VLLM_PLUGINS")
    if not metadata.entry_points(group="vllm.general_plugins", name="radiance_hooks"):
        return Finding(
            "error", "start-up", "", "RADIANCE_HOOKS=1 needs radiance-hooks installed as a package"
        )
    if allowed is not None and "radiance_hooks" not in allowed.split(","):
        return Finding(
            "error", "start-up", "", "RADIANCE_HOOKS=1 is set, but VLLM_PLUGINS omits radiance_hooks"
        )
    return Finding("ok", "start-up", "", "RADIANCE_HOOKS=1: vLLM's plugin entry point loads the hooks")
