"""`radiance-hooks check`"""

import re
import signal
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from radiance_hooks.cli import models
from radiance_hooks.cli.output import (
    JsonFlag,
    print_json,
    print_table,
    print_wrapped,
    stop,
)
from radiance_hooks.dry_run import cards, measured, process
from radiance_hooks.engine import untested
from radiance_hooks.engine.errors import nearest
from radiance_hooks.engine.overview import SUPPORTING

_CARD = f"One of {', '.join(cards.CARDS)}. By default, this machine's."


def check(
    model: models.Model,
    arguments: models.Arguments = None,
    card: Annotated[str | None, typer.Option(help=_CARD)] = None,
    advice: Annotated[
        bool, typer.Option(help="Try flags and variables that may let more hooks fire.")
    ] = True,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show vLLM's output on stderr.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Tell which hooks would fire for a model on a card, and why the others would not. It needs no GPU or weights."""
    loaded = models.require_hooks_and_vllm("check")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the dry run ends with this process
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="radiance-check-") as scratch:
            (source, own), chosen = models.locate(model, Path(scratch)), _choose(card)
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
    case, warnings = measured.nearest(found, chosen), (untested.about_installed(loaded), found.get("warning"))
    report |= {"measured": case if case["speedups"] else None, "nearest": case}
    report["warning"] = ". ".join(filter(None, warnings)) or None
    if as_json:
        print_json(report)
    else:
        _print(report, bool(firing))


def _choose(name: str | None) -> cards.Card:
    if name is None:
        return cards.present() or stop(
            f"this machine has no GPU. Name one with --card: {', '.join(cards.CARDS)}"
        )
    key = re.sub(r"[\s_-]", "", name.lower())
    return cards.CARDS.get(key) or stop(f"unknown card {name!r}. {nearest(key, cards.CARDS)}")


def _print(report: dict[str, Any], any_fires: bool) -> None:
    print_wrapped(f"{report['model']} on the {report['card']}, with vLLM {report['vllm']}", report["verdict"])
    if report["warning"]:
        print_wrapped(f"{report['warning']}.")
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
    if racing := ", ".join(sorted(hook["name"] for hook in report["hooks"] if hook["races"])):
        print_wrapped(f"On this card, the first start times {racing} beside vLLM, and keeps what wins.")
    if any_fires:
        _print_case(report["nearest"])
    if report["advice"]:
        print_wrapped("You could try:", *(f"  {each['flag']}: {each['why']}" for each in report["advice"]))
    if any_fires or report["advice"]:
        print_wrapped("`radiance-hooks bench` measures the gain on your card.")


def _print_case(case: dict[str, Any]) -> None:
    if case["speedups"]:
        stock = " ".join(["stock with", *case["stock_flags"]]) if case["stock_flags"] else "stock"
        print_wrapped(
            f"The nearest measured case is {case['model']}, on {case['measured_on']}. Against {stock}:",
            *(f"  {ratio:.2f}x  {measure}" for measure, ratio in case["speedups"].items()),
        )
    else:
        print_wrapped(f"No case like this one has been measured. The nearest is {case['model']}.")
    if case["differs"]:
        print_wrapped(f"That case differs: {'; '.join(case['differs'])}.")
