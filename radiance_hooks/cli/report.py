"""`radiance-hooks report`"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, BinaryIO

import typer

from radiance_hooks.cli.output import JsonFlag, expanded, plain, print_json, print_table, stop
from radiance_hooks.cli.runs import HookReport, Process, Run, collect, shortfalls
from radiance_hooks.engine import records
from radiance_hooks.engine.errors import nearest

__all__ = ["HookReport", "Process", "Run", "collect", "print_processes", "report", "shortfalls"]

_LONGEST_LINE = 1 << 20


def report(
    log: Annotated[
        str, typer.Argument(help="A RADIANCE_LOG file or saved server output; - for standard input.")
    ],
    require: Annotated[
        list[str] | None, typer.Option(help="Fail unless this hook fired in every worker where it applies.")
    ] = None,
    run: Annotated[str | None, typer.Option(help="A run_id. By default, the run that started last.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show, by process and rank, which hooks were applied, fired or skipped, and why."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if log == "-" else expanded(log).open("rb") as file:
            runs = collect(_records(file))
    except OSError as error:
        stop(f"cannot read {log}: {error.strerror}")
    if not runs:
        stop(
            f"{'standard input' if log == '-' else log} holds no radiance_hooks event: the hooks did not load",
            1,
        )
    run = run or list(runs)[-1]
    if run not in runs:
        stop(f"there is no run {run!r}. {nearest(run, runs)}")
    processes = list(runs[run].values())
    problems = shortfalls(
        processes, [name for names in require or () for name in names.replace(",", " ").split()]
    )
    if as_json:
        described = [dataclasses.asdict(process) for process in processes]
        print_json({"run_id": run, "runs": list(runs), "processes": described, "problems": problems})
    else:
        print(plain(f"Run {run}" + (f", one of {len(runs)} in this log" if len(runs) > 1 else "")))
        print_processes(processes)
    if problems:
        stop("\n".join(problems), 1)


def print_processes(processes: Iterable[Process]) -> None:
    rows = []
    for process in processes:
        for at, (name, hook) in enumerate(process.hooks.items()):
            fired = ", ".join(part.rpartition(":")[2] for part in hook.fired)
            first = process.name if at == 0 else ""
            rows.append(
                (
                    first,
                    name,
                    hook.state,
                    max(len(hook.applied), hook.patches),
                    fired,
                    "\n".join(hook.reasons),
                )
            )
    print_table(("Process", "Hook", "State", "Applied", "Fired at", "Skipped or failed because"), rows)


def _records(file: BinaryIO) -> Iterator[records.Record]:
    with contextlib.suppress(KeyboardInterrupt):  # a pipe from a live server has no end: report what came
        while line := file.readline(_LONGEST_LINE):
            if record := records.parse(line.decode(errors="replace")):
                yield record
