"""`radiance-hooks check`"""

import importlib.util
import json
import re
import signal
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.cli.output import (
    JsonFlag,
    expanded,
    load_config,
    print_json,
    print_table,
    print_text,
    stop,
)
from radiance_hooks.dry_run import cards, measured, process
from radiance_hooks.engine import switches, untested
from radiance_hooks.engine.errors import nearest
from radiance_hooks.engine.overview import SUPPORTING

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CARD = f"One of {', '.join(cards.CARDS)}. By default, this machine's."


def check(
    model: Annotated[
        str, typer.Argument(help="A folder or a Hub name with a config.json, or a preset of bench.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="After --: the arguments of vllm serve.")
    ] = None,
    card: Annotated[str | None, typer.Option(help=_CARD)] = None,
    advice: Annotated[
        bool, typer.Option(help="Try flags and variables that may let more hooks fire.")
    ] = True,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show vLLM's output on stderr.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Tell which hooks would fire for a model on a card, and why the others would not. It needs no GPU or weights."""
    loaded = load_config()
    if any(hook.decided_by == switches.MASTER for hook in loaded.hooks.values()):
        stop(f"{switches.MASTER}=0 switches every hook off")
    if importlib.util.find_spec("vllm") is None:
        stop("check needs vLLM, which is not installed")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the dry run ends with this process
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="radiance-check-") as scratch:
            (source, own), chosen = _locate(model, Path(scratch)), _choose(card)
            found = process.predict(
                source, chosen, (*own, *(arguments or ())), Path(scratch), verbose=verbose, advises=advice
            )
    except process.DryRunError as error:
        problem = "\n".join(
            filter(None, (str(error).replace(source, model), untested.about_installed(loaded)))
        )
        stop(problem + "\nWith --verbose, vLLM's output is shown." * (not verbose))
    except OSError as error:
        stop(f"cannot start the dry run: {error}", 1)
    firing = sorted(
        hook["name"] for hook in found["hooks"] if hook["fires"] and hook["name"] not in SUPPORTING
    )
    verdict = (
        f"These hooks will fire: {', '.join(firing)}." if firing else "No hook will fire: it runs as stock."
    )
    report = {"model": model, "card": chosen.name, "verdict": verdict, **found}
    report |= {"measured": measured.nearest(found), "warning": untested.about_installed(loaded)}
    if as_json:
        print_json(report)
    else:
        _print(report, bool(firing))


def _locate(model: str, scratch: Path) -> tuple[str, tuple[str, ...]]:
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
        PRESETS[model].write(scratch / model)
        return str(scratch / model), PRESETS[model].arguments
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


def _choose(name: str | None) -> cards.Card:
    if name is None:
        return cards.present() or stop(
            f"this machine has no GPU. Name one with --card: {', '.join(cards.CARDS)}"
        )
    key = re.sub(r"[\s_-]", "", name.lower())
    return cards.CARDS.get(key) or stop(f"unknown card {name!r}. {nearest(key, cards.CARDS)}")


def _print(report: dict[str, Any], any_fires: bool) -> None:
    print_text(f"{report['model']} on the {report['card']}, with vLLM {report['vllm']}\n{report['verdict']}")
    if report["warning"]:
        print_text(f"{report['warning']}.")
    rows = [
        (
            hook["name"],
            "yes" if hook["fires"] else "no",
            hook["layers"] or "",
            "\n".join(hook["failures"]) if hook["fires"] else hook["reason"],
        )
        for hook in sorted(report["hooks"], key=lambda hook: (not hook["fires"], hook["name"]))
        if hook["name"] not in SUPPORTING or hook["failures"]
    ]
    print_table(("Hook", "Fires", "Layers", "Why not"), rows)
    if case := report["measured"]:
        speedups = ", ".join(f"{measure} {ratio:.2f}x" for measure, ratio in case["speedups"].items())
        print_text(f"The nearest measured case is {case['model']}, on {case['measured_on']}:\n  {speedups}")
    elif any_fires:
        print_text("No case like this one has been measured.")
    if report["advice"]:
        print_text("\n".join(["You could try:", *(f"  {a['flag']}: {a['why']}" for a in report["advice"])]))
    if any_fires or report["advice"]:
        print_text("`radiance-hooks bench` measures the gain on your card.")
