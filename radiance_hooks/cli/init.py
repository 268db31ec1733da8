"""`radiance-hooks init`"""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from radiance_hooks import whole_file
from radiance_hooks.cli.output import JsonFlag, expanded, load_config, print_json, print_text, stop

_HEAD = """\
# Laid over the bundled hooks.toml, key by key, when RADIANCE_HOOKS_CONFIG names this file.
# Each commented line shows a default. Check your changes with `radiance-hooks doctor`.
"""
_OWN_HOOK = """
# A hook of your own. Python files beside this one can be imported; my_hooks.py would hold:
#
#     def timed(wrapped, instance, args, kwargs):
#         return wrapped(*args, **kwargs)
#
# [hooks.my_hook]
# summary = "One line: what it does."
# affects_graph = false
# process = "engine"  # where it is expected to fire: worker, engine, api or any
# options = { limit = 3 }
#
# [[hooks.my_hook.patch]]
# target = "vllm.v1.core.sched.scheduler:Scheduler.schedule"
# wrap = "my_hooks:timed"
"""


def init(
    file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("radiance.toml"),
    as_json: JsonFlag = False,
) -> None:
    """Write a commented starter config. An existing file is never overwritten."""
    text = _HEAD
    for hook in load_config({}).hooks.values():
        text += f"\n# {' '.join(hook.summary.split())}\n[hooks.{hook.name}]\n# enabled = {json.dumps(hook.enabled)}\n"
        simple = {name: value for name, value in hook.options.items() if not isinstance(value, dict)}
        text += "".join(f"# options.{name} = {json.dumps(v, default=str)}\n" for name, v in simple.items())
    file = expanded(file).absolute()
    try:
        whole_file.write(file, text + _OWN_HOOK, overwrite=False)
    except OSError as error:
        stop(f"cannot write {file}: {error.strerror}")
    if as_json:
        print_json({"path": file})
    else:
        print_text(f"Wrote {file}. To use it:\n  export RADIANCE_HOOKS_CONFIG={shlex.quote(str(file))}")
