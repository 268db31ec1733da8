"""`radiance-hooks bench`"""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from radiance_hooks import whole_file
from radiance_hooks.bench import chart, firing, sampling, table, traces, traffic
from radiance_hooks.bench.job import FORCED, HOOKS, ArgumentError, Arm, BenchError, Job, Stock
from radiance_hooks.bench.presets import PRESETS, write_tokenizer
from radiance_hooks.bench.process import environment_of
from radiance_hooks.cli.output import JsonFlag, expanded, load_config, plain, print_json, print_table, stop
from radiance_hooks.engine.errors import nearest
from radiance_hooks.engine.finder import CONFIG_VARIABLE

_MODEL = f"A checkpoint's folder, a hub name, or a preset with random weights: {', '.join(PRESETS)}."
_TOGETHER = "The most arms on the card at once. By default, as many as fit."
_BATCHES, _PREFILLS = "1,8,32", "128,1024,4096"
_SAMPLING = (
    f"One of {', '.join(sampling.NAMED)}, or settings such as temperature=0.6,top_p=0.9. By default, qwen."
    " Give it several times to time decode steps under each."
)
_TRACE = (
    f"Replay conversations in place of the other measures: a JSONL file, or {', '.join(traces.GENERATED)}."
)
_ACCEPTANCE = "Tokens that a step with drafts gives on random weights: 2.8 for three drafts. 0 fixes none."


def bench(
    model: Annotated[str, typer.Argument(help=_MODEL)],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="After --: the arguments of vllm serve, for every arm.")
    ] = None,
    batch: Annotated[str, typer.Option(help="Batch sizes of the decode step.")] = _BATCHES,
    prefill: Annotated[str, typer.Option(help="Prompt lengths of the prefill.")] = _PREFILLS,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each arm takes.")] = 5,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps in a turn.")] = 48,
    ablate: Annotated[
        bool, typer.Option("--ablate", help="Also run without each hook, for its share.")
    ] = False,
    suggest: Annotated[
        bool,
        typer.Option("--suggest", help="Ablate, try hooks that wait to be measured, print the best config."),
    ] = False,
    configs: Annotated[
        list[str] | None, typer.Option("--try", metavar="FILE", help="Add an arm with this config file.")
    ] = None,
    stock_with: Annotated[
        list[str] | None,
        typer.Option(metavar="ARGUMENTS", help="Add a stock arm with these further arguments."),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=4, help="Cut a preset down to this many layers.")] = None,
    together: Annotated[int | None, typer.Option(min=1, help=_TOGETHER)] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also list each arm's kernels.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder. By default, bench-DATE-TIME.")
    ] = None,
    as_json: JsonFlag = False,
    clients: Annotated[
        str | None,
        typer.Option(help="Clients of the load, or 0 for no load. By default 8, and 1 on a trace."),
    ] = None,
    samplings: Annotated[
        list[str] | None, typer.Option("--sampling", metavar="SETTINGS", help=_SAMPLING)
    ] = None,
    load_sampling: Annotated[
        str | None,
        typer.Option(metavar="SETTINGS", help="Those of the load. By default, the first --sampling."),
    ] = None,
    context: Annotated[
        int, typer.Option(min=1, help="Tokens behind the first decode step that is timed.")
    ] = traffic.PROMPT_TOKENS,
    acceptance: Annotated[float | None, typer.Option(metavar="TOKENS", help=_ACCEPTANCE)] = None,
    stock: Annotated[
        Stock, typer.Option(help="Stock vLLM with its default flags, with its fastest, or both.")
    ] = Stock.BOTH,
    http: Annotated[
        bool, typer.Option("--http", help="Time only the load, as chat completions from real servers.")
    ] = False,
    rank_of: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help="Time one rank's shard of -tp N, without the collectives."),
    ] = None,
    skewed: Annotated[
        bool, typer.Option("--skewed", help="Make random weights prefer some experts, as real ones do.")
    ] = False,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help=_TRACE)] = None,
    trace_tokens: Annotated[
        int, typer.Option(min=1, help="Roughly how many of the trace's generated tokens are timed.")
    ] = 8000,
) -> None:
    """Time stock vLLM against the hooks on this card. An arm whose hooks did not fire is refused."""
    loaded, sizes = load_config(), (_sizes("--batch", batch), _sizes("--prefill", prefill))
    clients = clients if clients is not None else "1" if trace else "8"
    loads = () if clients.strip() == "0" else _sizes("--clients", clients)
    if trace and (http or acceptance is not None):
        stop("--trace takes neither --http nor --acceptance")
    only_load = "--trace" if trace else "--http" if http else None
    if only_load and (
        not loads or profile or (batch, prefill, context) != (_BATCHES, _PREFILLS, traffic.PROMPT_TOKENS)
    ):
        stop(
            f"{only_load} times only the load: it needs clients,"
            " and takes no --batch, --prefill, --context or --profile"
        )
    if acceptance and not acceptance >= 1:
        stop(f"--acceptance takes the tokens that a step gives, which are at least 1, not {acceptance:g}")
    decoded = _samplings("--sampling", samplings or ["qwen"])
    served = decoded if only_load else decoded[:1]
    if load_sampling is not None:
        served = _samplings("--load-sampling", [load_sampling])
    arms = [Arm(HOOKS), *map(_config_arm, dict.fromkeys(configs or ()))]
    arms += map(_stock_arm, dict.fromkeys(stock_with or ()))
    _check_model(model, layers)
    if not any(hook.enabled and name not in firing.UNTIMED for name, hook in loaded.hooks.items()):
        stop("every hook that could change a step is off: see `radiance-hooks list`")
    if importlib.util.find_spec("vllm") is None:
        stop("bench needs vLLM, which is not installed")
    folder = _make_folder(out)
    try:
        source, own = _locate(model, layers, folder / "model", http)
    except OSError as error:
        stop(f"cannot write to {folder}: {error.strerror}")
    from radiance_hooks.bench.results import Results
    from radiance_hooks.bench.session import Session

    for number in (signal.SIGTERM, signal.SIGHUP):  # each arm has its own session
        signal.signal(number, signal.default_int_handler)
    batches, prefills = ((), ()) if only_load else sizes
    job = Job(
        source,
        (*own, *(arguments or ())),
        batches,
        prefills,
        steps,
        rounds,
        loads,
        profile,
        samplings=decoded,
        load_samplings=served,
        context=context,
        acceptance=acceptance,
        stock=stock,
        http=http,
        rank_of=rank_of,
        skewed=skewed,
        trace=_trace(trace, source, (*own, *(arguments or ())), trace_tokens) if trace else None,
    )
    title = model if layers is None else f"{model}, {layers} layers"
    title += f", one rank of {rank_of}" * bool(rank_of)

    def save(results: Results) -> None:
        with contextlib.suppress(OSError):  # measuring goes on, and the last write reports a full disk
            _save(results.summary(title), folder, profile)

    try:
        with Session(job, folder / "logs", together, _announce, save) as session:
            session.compare(arms)
            if suggest:
                session.try_forcing(loaded)
            if ablate or suggest:
                session.ablate(loaded)
            results = session.finish()
    except BenchError as error:
        stop(error, 2 if isinstance(error, ArgumentError) else 1)
    except OSError as error:
        stop(f"cannot start an arm: {error}", 1)
    except KeyboardInterrupt:
        stop(f"interrupted; the arms are stopped, and what they had measured is in {folder}", 130)
    report = results.summary(title)
    if suggest and results.compares():  # stock alone has beaten nothing
        from radiance_hooks.bench.suggestion import suggest as fastest_config

        report["suggestion"] = fastest_config(results)
    _present(report, folder, profile, as_json)


def _save(report: dict[str, Any], folder: Path, profile: bool) -> None:
    files = {folder / "report.json": json.dumps(report, indent=2) + "\n"}
    if len(report["arms"]) > 1:
        files[folder / "report.txt"] = _text(report, profile)
    else:  # an arm that was refused since the last save has no figures
        (folder / "report.txt").unlink(missing_ok=True)
    if "suggestion" in report:
        files[folder / "hooks.toml"] = report["suggestion"]
    whole_file.write_all(files)


def _save_chart(report: dict[str, Any], folder: Path) -> None:
    title = "\n".join([plain(table.heading(report)), *table.caveats(report)])
    try:
        whole_file.write(folder / "chart.png", chart.draw(title, chart.bars_of(report)))
    except ImportError as error:
        _announce(f"There is no chart, because it needs matplotlib: {error}")


def _text(report: dict[str, Any], profile: bool) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print(plain(table.heading(report)), *table.method(report), *table.caveats(report), sep="\n")
        for headings, *rows in table.tables(report, profile):
            print_table(headings, rows)
    return text.getvalue()


def _present(report: dict[str, Any], folder: Path, profile: bool, as_json: bool) -> None:
    """It prints first, so that a full disk loses no figure."""
    compared = len(report["arms"]) > 1
    if compared:
        print(
            _text(report, profile).rstrip(),
            file=sys.stderr if as_json or "suggestion" in report else sys.stdout,
        )
    if as_json:
        print_json(report)
    else:
        print(report.get("suggestion", ""), end="")
    sys.stdout.flush()
    try:
        _save(report, folder, profile)
        if compared:
            _save_chart(report, folder)
    except OSError as error:
        stop(f"cannot write {error.filename}: {error.strerror}", 1)
    _announce(f"The report and each arm's log are in {folder}")
    refused = dict(report["refused"])
    if FORCED in report["arms"] and refused.get(HOOKS, "").startswith(firing.NONE_FIRED):
        _announce(f"The arm {HOOKS!r} is left out: {refused.pop(HOOKS)}")
    if refused:
        stop("\n".join(f"the arm {name!r} is refused: {why}" for name, why in refused.items()), 1)


def _sizes(option: str, text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 8 and int(part) for part in parts):
        stop(f"{option} takes whole numbers from 1 to 9999999, such as 1,8,32, not {text!r}")
    return tuple(dict.fromkeys(map(int, parts)))


def _samplings(option: str, texts: list[str]) -> tuple[sampling.Sampling, ...]:
    by_name = {}
    for text in texts:
        try:
            parsed = sampling.parse(text)
        except ValueError as error:
            stop(f"{option} {text!r}: {error}")
        by_name[parsed.name] = parsed
    return tuple(by_name.values())


def _trace(name: str, model: str, arguments: tuple[str, ...], budget: int) -> traces.Trace:
    from transformers import AutoConfig, AutoTokenizer

    given = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    given.add_argument("--tokenizer")
    source = given.parse_known_args(arguments)[0].tokenizer
    tokenizer = functools.cache(lambda: AutoTokenizer.from_pretrained(source or model))

    def encode(text: str) -> list[int]:
        if source is None and "--skip-tokenizer-init" in arguments:
            raise ValueError("messages need a tokenizer, and a preset has none. Add -- --tokenizer NAME")
        return tokenizer().encode(text, add_special_tokens=False)

    try:
        return traces.load(
            name, AutoConfig.from_pretrained(model).get_text_config().vocab_size, encode, budget
        )
    except (OSError, ValueError) as error:
        stop(f"--trace {name}: {error}")


def _config_arm(file: str) -> Arm:
    arm = Arm(f"hooks with {file}", variables={CONFIG_VARIABLE: str(expanded(file).absolute())})
    load_config(environment_of(arm))  # a bad file stops the command before any arm starts
    return arm


def _stock_arm(text: str) -> Arm:
    try:
        return Arm(f"stock with {text}", stock=True, arguments=tuple(shlex.split(text)))
    except ValueError as error:
        stop(f"--stock-with {text!r}: {error}")


def _check_model(model: str, layers: int | None) -> None:
    if model in PRESETS:
        return
    if layers is not None:
        stop("--layers is for presets only")
    is_hub_name = model.count("/") == 1 and not model.startswith(("/", ".", "~"))
    if not is_hub_name and "://" not in model and not expanded(model).exists():
        stop(f"{model!r} is no folder, hub name or preset. {nearest(model, PRESETS)}")


def _locate(model: str, layers: int | None, scratch: Path, http: bool) -> tuple[str, tuple[str, ...]]:
    """The model as vLLM is to be given it, and the arguments that it needs."""
    if model in PRESETS:
        own = PRESETS[model].write(scratch, layers)
        return str(scratch), (*own, *(write_tokenizer(scratch) if http else ["--skip-tokenizer-init"]))
    return str(expanded(model).absolute()) if expanded(model).exists() else model, ()


def _make_folder(out: Path | None) -> Path:
    folder = expanded(out or time.strftime("bench-%Y%m%d-%H%M%S")).absolute()
    try:
        if folder.is_dir() and any(folder.iterdir()):
            stop(f"{folder} is not empty, and bench overwrites nothing")
        (folder / "logs").mkdir(parents=True)
    except OSError as error:
        stop(f"cannot write to {folder}: {error.strerror}")
    return folder


def _announce(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
