"""`radiance-hooks report`"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from radiance_hooks.cli import log_reader
from radiance_hooks.cli.output import (
    JsonFlag,
    plain,
    print_json,
    print_table,
    print_text,
    print_wrapped,
    stop,
)
from radiance_hooks.cli.runs import Folder, HookReport, Process, Run, collect, shortfalls
from radiance_hooks.engine.errors import nearest
from radiance_hooks.engine.overview import SUPPORTING, Overview

__all__ = ["HookReport", "Process", "Run", "collect", "print_processes", "report", "shortfalls"]
_UNUSED = ("waiting", "skipped")


def report(
    log: Annotated[
        str, typer.Argument(help="A RADIANCE_LOG file or saved server output; - for standard input.")
    ],
    require: Annotated[
        list[str] | None, typer.Option(help="Fail unless this hook fired in every worker where it applies.")
    ] = None,
    run: Annotated[str | None, typer.Option(help="A run_id. By default, the run that started last.")] = None,
    as_json: JsonFlag = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if any hook failed, even for one layer.")
    ] = False,
) -> None:
    """Show the verdict on a server, and by process and rank which hooks fired or were skipped, and why."""
    name, folder = "standard input" if log == "-" else log, Folder(run)
    reading = log_reader.read(log, name, folder.add)
    runs = folder.ids()
    if not runs:
        stop(f"{name} {reading.why_empty()}", 2 if reading.is_doubtful else 1)
    if note := reading.note():
        print(f"radiance-hooks: {plain(name)}: {note}", file=sys.stderr)
    run = run or runs[-1]
    if run not in runs:
        stop(f"there is no run {run!r}. {nearest(run, runs[-1000:])}")
    if not folder.is_whole(run):
        stop(f"the events of the last run lie too far apart in {name}. Ask for it with --run {run}")
    processes = list(folder.runs[run].values())
    if all(process.inactive for process in processes):
        stop(f"the hooks did not load in the run {run}: {processes[0].inactive}", 1)
    problems = shortfalls(
        processes, [name for names in require or () for name in names.replace(",", " ").split()]
    )
    overview, ready = folder.overview(run), folder.verdicts.get(run, {})
    if strict:
        problems += [f"{hook} failed: {reason}" for hook, reason in overview.failed.items()]
    if as_json:
        verdict = {"verdict": overview.sentence, "version": ready.get("version"), "vllm": ready.get("vllm")}
        described = [dataclasses.asdict(process) for process in processes]
        details = {"run_id": run, "runs": runs, "processes": described, "problems": problems}
        print_json(verdict | dataclasses.asdict(overview) | details)
    else:
        _print_overview(overview)
        build = f" of radiance_hooks {ready.get('version')} on vLLM {ready.get('vllm')}" if ready else ""
        print_text(f"Run {run}{build}" + (f", one of {len(runs)} in this log" if len(runs) > 1 else ""))
        print_processes(processes)
    if problems:
        stop("\n".join(problems), 1)


def _print_overview(overview: Overview) -> None:
    print_wrapped(
        overview.sentence,
        *(f"  {hook} failed: {reason}" for hook, reason in sorted(overview.failed.items())),
        *(f"  {hook} is not active: {reason}" for hook, reason in sorted(overview.inactive.items())),
        "",
    )


def print_processes(processes: Sequence[Process]) -> None:
    """A hook that no process has applied gets no row. The verdict has its reason."""
    used = {name for each in processes for name, hook in each.hooks.items() if hook.state not in _UNUSED}
    for process in processes:
        rows = [
            (name, hook.state, _applied(hook), _sites(hook), "\n".join(hook.reasons))
            for name, hook in sorted(process.hooks.items(), key=lambda item: item[1].state != "fired")
            if hook.failures or (name in used and name not in SUPPORTING)
        ]
        if process.inactive:
            print_wrapped(f"{process.name} is inactive: {process.inactive}")
        elif rows:
            print_text(f"{process.name}:")
            print_table(("Hook", "State", "Applied", "Fired at", "Left to vLLM because"), rows)


def _applied(hook: HookReport) -> int | str:
    """Empty for none, because a console log says that a hook fired without saying how often it was applied."""
    return max(len(hook.applied), hook.patches) or ""


def _sites(hook: HookReport) -> str:
    return ", ".join(part.rpartition(":")[2] for part in hook.fired)
