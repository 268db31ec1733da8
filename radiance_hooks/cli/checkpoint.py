"""`radiance-hooks checkpoint`: inspect, verify and convert FP4 checkpoints."""

import contextlib
import errno
import signal
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from radiance_hooks.cli.output import JsonFlag, print_json, print_text, stop
from radiance_hooks.cli.progress import progress
from radiance_hooks.formats.checkpoint.memory import size_text

app = typer.Typer(help="Inspect, verify and convert FP4 checkpoints.", no_args_is_help=True)

Checkpoint = Annotated[Path, typer.Argument(help="A checkpoint's folder, or one safetensors file.")]
MOST_PROBLEMS = 20


class Target(StrEnum):
    PLAIN = "plain"
    CSF = "csf"
    CSF_32X2 = "csf_32x2_v1"


@app.command()
def inspect(checkpoint: Checkpoint, as_json: JsonFlag = False) -> None:
    """Show a checkpoint's encodings and sizes, and the hooks and memory it needs. Reads only headers."""
    from radiance_hooks.formats.checkpoint.report import report
    from radiance_hooks.formats.checkpoint.survey import survey

    with _bad_input_exits():
        found = survey(checkpoint)
        if found.problems:
            raise found.problems[0]
    facts = report(found)
    if as_json:
        print_json(facts)
    else:
        print_text("\n".join(f"{label:<11}{text}" for label, text in _rows(facts)))


@app.command()
def verify(checkpoint: Checkpoint, as_json: JsonFlag = False) -> None:
    """Check the files, their numbering, the index, the CSF scales and the PLE table. Exits with 1 on a fault."""
    from radiance_hooks.formats.checkpoint import inventory
    from radiance_hooks.formats.checkpoint.survey import survey, value_checks

    with _bad_input_exits():
        found = survey(checkpoint)
        checks = list(value_checks(found))
        with progress("Verifying", sum(size for size, _ in checks)) as advance:
            for size, check in checks:
                found.attempt(check)
                advance(size)
        is_whole = found.whole_folder and not found.problems
        notes = list(inventory.notes(checkpoint, found.shards, found.catalog)) if is_whole else []
    problems = [str(problem) for problem in found.problems]
    counts = {"files": len(found.shards), "csf_matrices": len(found.scales), "ple_tables": len(found.tables)}
    if as_json:
        print_json({"ok": not problems, **counts, "problems": problems, "notes": notes})
    elif problems:
        shown = f"; the first {MOST_PROBLEMS} are shown, and --json lists all" * (
            len(problems) > MOST_PROBLEMS
        )
        lines = [*problems[:MOST_PROBLEMS], f"FAILED: {len(problems)} problem(s){shown}"]
        print_text("\n".join(lines))
    else:
        print_text(
            "OK: {files} file(s), {csf_matrices:,} CSF matrices, {ple_tables} PLE table(s)".format(**counts)
        )
        for note in notes:
            print_text(f"Note: {note}")
    raise typer.Exit(1 if problems else 0)


@app.command()
def convert(
    checkpoint: Checkpoint,
    output: Annotated[Path, typer.Argument(help="The folder to create. It appears only once it is whole.")],
    to: Annotated[
        Target, typer.Option(help="How to store the scales. MXFP4 scales take mxfp4_csf for either CSF.")
    ],
) -> None:
    """Copy a checkpoint, compressing its FP4 block scales to CSF or decoding them."""
    from radiance_hooks.formats.checkpoint import convert as converter
    from radiance_hooks.formats.checkpoint.survey import survey

    with _bad_input_exits(), _signals_unwind():
        found = survey(checkpoint)
        before = sum(entry.size for entry in found.catalog.values())
        with _failed_write_exits(output), progress("Converting", before) as advance:
            done = converter.convert(checkpoint, found, output, to.value, advance)
    print_text(
        f"Wrote {output}: {done.converted:,} scales converted, {size_text(before)} -> {size_text(done.size)}"
    )
    if done.left_plain:
        print_text(f"{done.left_plain:,} scales are plain, because the encoding cannot store their shape")


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each line of `inspect`, as a label and a text."""
    counts = f"{facts['tensors']:,} tensors, {facts['files']} file(s)"
    yield "Stored", f"{size_text(facts['stored_bytes'])}: {counts}"
    for name, row in facts["encodings"].items():
        sizes = f"{size_text(row['stored_bytes'])} stored, {size_text(row['decoded_bytes'])} decoded"
        yield "Scales", f"{name}: {row['matrices']:,} matrices, {sizes}, {row['exceptions']:,} exceptions"
    for row in facts["ple_tables"]:
        yield "PLE table", row["name"]
        yield "", f"NVFP4 {row['shape']}, {row['shards']} shards, global scale: {row['global_scale']}"
        yield "", f"{size_text(row['stored_bytes'])} packed, {size_text(row['decoded_bytes'])} as BF16"
    needs = [("Needs", f"{hook} {when}") for hook, cases in facts["hooks"].items() for when in cases]
    yield from needs or [("Needs", "no hooks: it has no CSF scales and no NVFP4 PLE table")]
    memory = facts["memory"]
    yield "Memory", f"{size_text(memory['weights_bytes'])} of weights once loaded"
    if facts["ple_tables"]:
        expanded = size_text(memory["weights_with_expanded_table_bytes"])
        yield "", f"{expanded} where ple_table expands the table"
    if memory["host_available_bytes"] is not None:
        yield "", f"{size_text(memory['host_available_bytes'])} of host memory is available here"


@contextlib.contextmanager
def _bad_input_exits() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        stop(error)


@contextlib.contextmanager
def _failed_write_exits(output: Path) -> Iterator[None]:
    """The error of a failed write names no file, or a scratch file that is gone by now."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        stop(f"cannot write {output}: {error.strerror}")


@contextlib.contextmanager
def _signals_unwind() -> Iterator[None]:
    """Turn the signals that would end the process on the spot into an exception, so that clean-up runs."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
