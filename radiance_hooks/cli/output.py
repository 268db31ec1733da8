"""What the commands share: tables, JSON, and the exits for bad input and for a failed write."""

import contextlib
import io
import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from radiance_hooks.engine import config
from radiance_hooks.engine.errors import ConfigError
from radiance_hooks.engine.schema import Config

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_WIDTH = 100
_COLOURS = {
    **dict.fromkeys(("ok", "on", "fired"), "green"),
    **dict.fromkeys(("warning", "auto", "applied", "waiting"), "yellow"),
    **dict.fromkeys(("error", "failed"), "red"),
}


def plain(value: object) -> str:
    """Text that cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(plain(cell), _COLOURS.get(str(cell), "")) for cell in row))
    with _failed_output_exits():
        Console(width=None if sys.stdout.isatty() else _WIDTH).print(table)


def print_json(value: Any) -> None:
    print_text(json.dumps(value, indent=2, default=str))


def print_text(text: object) -> None:
    """Print a line or several, so that they cannot steer the terminal."""
    with _failed_output_exits():
        print(plain(text), flush=True)


def print_wrapped(*paragraphs: str) -> None:
    """The further lines of an indented paragraph are indented some more."""
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    for text in paragraphs:
        wrapper.subsequent_indent = " " * 4 * text.startswith(" ")
        print_text(wrapper.fill(plain(text)))


def print_path(path: str) -> None:
    """Print a path byte for byte, for a shell to use."""
    with _failed_output_exits():
        typer.echo(os.fsencode(path))


@contextlib.contextmanager
def _failed_output_exits() -> Iterator[None]:
    if sys.stdout is None:
        stop("cannot write to standard output: it is closed")
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale cannot spell
        yield
    except BrokenPipeError:  # the reader has seen enough, and Typer exits quietly
        raise
    except OSError as error:
        # Python would try to write the buffer again at exit, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        stop(f"cannot write to standard output: {error.strerror}")


def stop(message: object, code: int = 2) -> NoReturn:
    print(f"radiance-hooks: {plain(message)}", file=sys.stderr)
    raise typer.Exit(code)


def load_config(environment: Mapping[str, str] = os.environ) -> Config:
    try:
        return config.load(environment)
    except ConfigError as error:
        stop(error)


def expanded(path: str | Path) -> Path:
    """A path as the user typed it. `Path.expanduser` raises for a user that does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
