"""The model that `check` and `tune` are given. Neither needs its weights."""

import importlib.util
import json
import re
from pathlib import Path
from typing import Annotated

import typer

from radiance_hooks.bench.presets import LOADER, PRESETS
from radiance_hooks.cli.output import expanded, load_config, stop
from radiance_hooks.engine import switches
from radiance_hooks.engine.schema import Config

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Model = Annotated[
    str, typer.Argument(help="A folder or a Hub name with a config.json, or a preset of bench.")
]
Arguments = Annotated[list[str] | None, typer.Argument(help="After --: the arguments of vllm serve.")]


def require_hooks_and_vllm(command: str) -> Config:
    loaded = load_config()
    if any(hook.decided_by == switches.MASTER for hook in loaded.hooks.values()):
        stop(f"{switches.MASTER}=0 switches every hook off")
    if importlib.util.find_spec("vllm") is None:
        stop(f"{command} needs vLLM, which is not installed")
    return loaded


def locate(model: str, scratch: Path) -> tuple[str, tuple[str, ...]]:
    """What vLLM is to load, and the arguments that go with it. A folder beats a preset or a Hub name."""
    path = expanded(model)
    if model and path.exists():
        folder = path.parent if path.name == "config.json" else path
        if not folder.is_dir():
            stop(f"{model} is a file. Give the folder that has the model's config.json under that name")
        if not (folder / "config.json").exists() and not (folder / "params.json").exists():  # Mistral's name
            stop(f"{model} has no config.json")
        for file in filter(Path.exists, (folder / "config.json", folder / "hf_quant_config.json")):
            _check_json(file)
        return str(folder.absolute()), ()
    if model in PRESETS:
        (scratch / model).mkdir()
        return str(scratch / model), PRESETS[model].write(scratch / model)[len(LOADER) :]
    if not _HUB_NAME.fullmatch(model):
        stop(f"there is no folder {model!r}, and that is no Hub name")
    return model, ()


def _check_json(file: Path) -> None:
    """vLLM would refuse these files too, some of them without naming the cause."""
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
    except OSError as error:
        stop(f"cannot read {file}: {error.strerror}")
    except UnicodeDecodeError:
        stop(f"{file} is not UTF-8, which vLLM needs")
    except (ValueError, RecursionError) as error:
        stop(f"{file} is not JSON that vLLM can read: {error}")
    if not isinstance(content, dict):
        stop(f"{file} must hold a JSON object, not a {type(content).__name__}")
