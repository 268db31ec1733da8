"""`radiance-hooks vocab`: build a vocabulary list for the drafter, and check one against other text."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radiance_hooks import whole_file
from radiance_hooks.cli.output import JsonFlag, plain, print_json, print_table, print_text, stop
from radiance_hooks.cli.progress import progress
from radiance_hooks.formats.vocab import list_file
from radiance_hooks.formats.vocab.corpus import Corpus, files_in
from radiance_hooks.formats.vocab.errors import VocabError

if TYPE_CHECKING:
    from radiance_hooks.formats.vocab.counts import Counts, Tally

app = typer.Typer(help="Build and check vocabulary lists for the MTP drafter.", no_args_is_help=True)

Texts = Annotated[
    list[Path],
    typer.Argument(metavar="TEXT...", help="Text files, chat logs in JSON or JSONL, or folders of them."),
]
Tokenizer = Annotated[
    str, typer.Option(help="The model's folder, its tokenizer.json, or its name on the hub.")
]
AllRoles = Annotated[
    bool, typer.Option("--all-roles", help="Count every turn of a chat, not only the model's.")
]
VocabSize = Annotated[
    int | None,
    typer.Option(
        min=1, help="The model's vocab_size.", show_default="from the config.json beside the tokenizer"
    ),
]
DEFAULT_SIZE = 32_768
SIZES = (4096, 8192, 16_384, 32_768, 49_152, 65_536, 98_304, 131_072)


@app.command()
def build(
    texts: Texts,
    tokenizer: Tokenizer,
    output: Annotated[Path, typer.Option("--output", "-o", help="The list to write. It must not exist.")],
    size: Annotated[
        int | None, typer.Option(min=1, help="How many ids to keep.", show_default="32768")
    ] = None,
    all_roles: AllRoles = False,
    as_json: JsonFlag = False,
    vocab_size: VocabSize = None,
) -> None:
    """Rank tokens by their count in the texts, write the first, and report held-out coverage by size."""
    with _failed_write_exits(output):
        _check_writable(output)
    with _bad_input_exits():
        files, tally = files_in(texts), _tally(tokenizer, vocab_size)
        size = size or min(DEFAULT_SIZE, tally.listable)
        least = sum(token < tally.listable for token in list_file.special_ids(tally.tokenizer))
        if not least <= size <= tally.listable:
            stop(
                f"--size must be from {least}, the special tokens, to {tally.listable}, the vocabulary, not {size}"
            )
        for _ in _count(files, tally, all_roles):
            pass
    content = list_file.render(tally.ranking(tally.total)[:size], tally.tokenizer, tokenizer)
    with _failed_write_exits(output):
        whole_file.write(output, content, overwrite=False)
    by_size = tally.held_out_coverage(sorted({size, *(other for other in SIZES if other < tally.listable)}))
    tokens, held_out, distinct = (
        int(tally.total.sum()),
        int(tally.held_out.sum()),
        int((tally.total > 0).sum()),
    )
    if as_json:
        counts = {"tokens": tokens, "held_out_tokens": held_out, "distinct_tokens": distinct}
        coverages = [{"size": other, "coverage": share} for other, share in by_size.items()]
        print_json({"output": str(output), "size": size, **counts, "held_out": coverages})
        return
    print_text(f"Wrote {size:,} ids to {output}, from {tokens:,} tokens of which {distinct:,} are distinct.")
    if held_out:
        print_table(
            ("size", f"coverage of {held_out:,} held-out tokens"),
            [(n, _percent(c)) for n, c in by_size.items()],
        )
    else:
        print_text("The text is too short to hold any of it out, so the list's coverage is unknown.")


@app.command()
def check(
    source: Annotated[
        str, typer.Argument(metavar="LIST", help="A list as text, JSON, .npy or .pt, or a count.")
    ],
    texts: Texts,
    tokenizer: Tokenizer,
    count: Annotated[int, typer.Option(min=0, help="Take only the list's first ids; 0 takes all.")] = 0,
    least: Annotated[float, typer.Option(min=0, max=1, help="Exit with 1 if the coverage is lower.")] = 0,
    all_roles: AllRoles = False,
    as_json: JsonFlag = False,
    vocab_size: VocabSize = None,
) -> None:
    """Report the share of each text's tokens that a list covers, with the special tokens that serving adds."""
    from radiance_hooks.formats.vocab.counts import coverage

    def describe(counts: "Counts") -> dict[str, Any]:
        return {"tokens": int(counts.sum()), "coverage": coverage(ids, counts)}

    with _bad_input_exits():
        files, tally = files_in(texts), _tally(tokenizer, vocab_size)
        ids = list_file.load(source, count, tally.vocab_size, tally.tokenizer)
        rows = [{"file": str(file), **describe(counts)} for file, counts in _count(files, tally, all_roles)]
    overall = describe(tally.total)
    if as_json:
        print_json({"size": len(ids), **overall, "files": rows})
    else:
        table = [(row["file"], f"{row['tokens']:,}", _percent(row["coverage"])) for row in rows]
        print_table(("text", "tokens", "coverage"), table)
        print_text(f"{len(ids):,} ids cover {_percent(overall['coverage'])} of {overall['tokens']:,} tokens.")
    if overall["coverage"] < least:
        stop(f"the coverage is below --least, {_percent(least)}", code=1)


def _tally(name: str, vocab_size: int | None) -> "Tally":
    try:
        import transformers

        from radiance_hooks.formats.vocab.counts import Tally
    except ImportError as error:
        stop(f"this command needs Transformers, which comes with vLLM ({error})")
    try:
        if Path(name).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        stop(f"cannot load the tokenizer {name}: {error}")
    tally = Tally(tokenizer, vocab_size := vocab_size or _configured_vocab_size(name))
    if vocab_size is None:
        _note(
            f"no config.json of {name} gives the model's vocab_size, so the tokenizer's {tally.size:,} ids are "
            "taken. If the model has fewer, pass --vocab-size"
        )
    return tally


def _configured_vocab_size(name: str) -> int | None:
    """As vLLM finds it. The config is read as plain JSON, so that a model of any type will do."""
    import transformers

    def inside(config: Any) -> int | None:
        if not isinstance(config, dict):
            return None
        sections = map(config.get, ("thinker_config", "text_config", "llm_config", "language_config"))
        sizes = *map(inside, sections), config.get("unpadded_vocab_size"), config.get("vocab_size")
        return next((size for size in sizes if type(size) is int and size > 0), None)

    try:
        file = transformers.utils.cached_file(
            Path(name).parent if Path(name).is_file() else name, "config.json"
        )
        return inside(json.loads(Path(file).read_bytes())) if file else None
    except (OSError, ValueError):
        return None


def _count(files: list[Path], tally: "Tally", all_roles: bool) -> Iterator[tuple[Path, "Counts"]]:
    """Add the files to the tally, and yield each with its own counts."""
    with progress("Counting", sum(file.stat().st_size for file in files)) as advance:
        corpus = Corpus(all_roles, advance)
        for file in files:
            before = tally.total
            tally.add(corpus.passages(file))
            yield file, tally.total - before
    if not tally.total.any():
        stop(". ".join(("found no text to count", *corpus.notes())))
    for note in corpus.notes():
        _note(note)


def _note(message: str) -> None:
    typer.echo(f"radiance-hooks: {plain(message)}", err=True)


def _check_writable(path: Path) -> None:
    """So that a path that cannot be written fails before the long count."""
    if os.path.lexists(path):
        stop(f"{path} already exists, and nothing is ever overwritten")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()


@contextlib.contextmanager
def _failed_write_exits(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        stop(f"cannot write {path}: {error.strerror}")


@contextlib.contextmanager
def _bad_input_exits() -> Iterator[None]:
    try:
        yield
    except VocabError as error:
        stop(error)
    except OSError as error:
        stop(f"cannot read {error.filename}: {error.strerror}")


def _percent(share: float | None) -> str:
    return "no text" if share is None else f"{share:.2%}"
