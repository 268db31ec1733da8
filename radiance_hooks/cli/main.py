"""The `radiance-hooks` command."""

from typing import Annotated

import typer

from radiance_hooks import __version__
from radiance_hooks.cli import (
    bench,
    check,
    checkpoint,
    demo,
    doctor,
    experts,
    init,
    listing,
    path,
    report,
    run,
    tune,
    vocab,
)
from radiance_hooks.cli.output import print_text

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check.check)
app.command("list")(listing.list_hooks)
app.command()(doctor.doctor)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(path.path)
app.command()(init.init)
app.command()(report.report)
app.command()(demo.demo)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(experts.experts)
app.add_typer(checkpoint.app, name="checkpoint")
app.add_typer(vocab.app, name="vocab")


def _print_version(asked: bool) -> None:
    if asked:
        print_text(__version__)
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Hooks that make stock vLLM faster. Exit codes: 0 for success, 1 for a failed check, 2 for bad input."""
