"""`radiance-hooks demo`"""

import contextlib
import importlib.util
import os
import signal
import tempfile
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from radiance_hooks.cli import report
from radiance_hooks.cli.output import JsonFlag, load_config, print_json, print_text, stop
from radiance_hooks.engine import untested, versions
from radiance_hooks.engine.schema import Config

if TYPE_CHECKING:
    from radiance_hooks.testing.server import Server

EXPECTED = ("fused_quant", "attn_quant")
PROMPT = "Hello, hooks"


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Go on serving until Ctrl-C.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Serve a tiny model with real vLLM and the hooks on, send a request, and show which hooks fired."""
    loaded = load_config()
    if importlib.util.find_spec("vllm") is None:
        stop("the demo needs vLLM, which is not installed. From a checkout, scripts/demo installs it.")
    caution = _check_release(loaded)
    from radiance_hooks.testing.server import ServerError

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the server has its own session
        signal.signal(number, signal.default_int_handler)
    columns = SpinnerColumn(finished_text="*"), TextColumn("{task.description}"), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), transient=True)

    def announce(stage: str) -> None:
        progress.console.print(stage, markup=False, highlight=False)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="radiance-demo-")))
        try:
            with progress:
                task = progress.add_task("working")
                announce("Writing a tiny FP8 Qwen3.5 checkpoint with random weights")
                server, device = _prepare(folder)
                stack.callback(server.stop)
                announce(f"Starting vllm serve on {device} at {server.url}; this can take a few minutes")
                server.start()
                server.wait_until_ready(
                    lambda: progress.update(task, description=f"{len(server.events())} events")
                )
                announce("Sending a request")
                answer = server.complete(PROMPT)["text"]
            _show(server, answer, as_json)
        except ServerError as error:
            stop(f"{error}\n{caution}" if caution else error, 1)
        except KeyboardInterrupt:
            stop("interrupted; stopping the server", 130)
        if keep and server.process is not None:
            with contextlib.suppress(KeyboardInterrupt):
                announce(f"Serving the model 'tiny' at {server.url}/v1. Ctrl-C stops it.")
                server.process.wait()
                stop(f"the server has stopped:\n{server.output()[-2000:]}", 1)


def _check_release(loaded: Config) -> str | None:
    """Stops if this vLLM rules out a hook that the demo is to show. Otherwise returns what its user must know."""
    version = versions.installed("vllm")
    misfits = untested.misfits(loaded, version)
    caution = version and untested.explain(loaded, version, misfits)
    for name in EXPECTED:
        if reason := untested.why_off(loaded, loaded.hooks[name], misfits):
            stop(
                "\n".join(
                    filter(None, (f"the demo needs {name}, which is off on this vLLM: {reason}", caution))
                ),
                1,
            )
    return caution


def _prepare(folder: Path) -> tuple["Server", str]:
    import torch

    from radiance_hooks.testing.checkpoints import WIDE_HEADS, write_checkpoint
    from radiance_hooks.testing.server import Server, model_classes

    gpu = torch.cuda.is_available()
    if gpu:
        arguments = ["--gdn-prefill-backend", "triton"]  # FlashInfer would first compile for minutes
    elif importlib.util.find_spec("ml_dtypes") is None:
        stop(
            "without a GPU the demo needs the package ml-dtypes: install radiance-hooks with its extra [cpu]"
        )
    elif not metadata.entry_points(group="vllm.platform_plugins", name="radiance_cpu"):
        stop(
            "without a GPU the demo needs radiance-hooks installed, since vLLM finds platforms by entry point"
        )
    else:
        arguments = ["--enforce-eager", *(() if versions.unmet(["vllm>=0.35"]) else model_classes("nvidia"))]
    model = write_checkpoint(folder / "model", "fp8", **(WIDE_HEADS if gpu else {}))  # type: ignore[arg-type]
    switches = {f"RADIANCE_HOOK_{name.upper()}": "1" for name in EXPECTED}
    switches |= {
        k: v for k, v in os.environ.items() if k.startswith("RADIANCE_") and v and k != "RADIANCE_LOG"
    }
    server = Server(model, *arguments, env=switches, gpu=gpu, folder=folder, timeout=1800)
    return server, "the GPU" if gpu else "the CPU platform"


def _show(server: "Server", answer: str, as_json: bool) -> None:
    runs = report.collect(server.events()).values()
    workers = [process for run in runs for process in run.values() if process.rank is not None]
    problems = report.shortfalls(workers, EXPECTED)
    if as_json:
        states = {name: hook.state for worker in workers for name, hook in worker.hooks.items()}
        print_json({"url": server.url, "answer": answer, "hooks": states, "problems": problems})
    else:
        print_text(f"{PROMPT!r} -> {answer!r} (random weights, so it means nothing)")
        report.print_processes(workers)
        if not problems:
            print_text(
                f"{' and '.join(EXPECTED)} fired. `radiance-hooks check MODEL` tells what would for yours."
            )
    if problems:
        stop("\n".join(problems), 1)
