"""A real `vllm serve` on loopback, for a tiny checkpoint."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from radiance_hooks import boot
from radiance_hooks.engine import records
from radiance_hooks.testing import cpu_environment, private_environment

PROMPTS = ("The quick brown fox jumps over", "def f(x): return x + 1")
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
_SMALL = ("--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "128")
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(RuntimeError):
    """The server did not start, or refused a request. The message holds its last output."""


def model_classes(vendor: str) -> tuple[str, str]:
    """Arguments that make any platform run the Qwen3.5 classes of `vendor`: nvidia, amd or generic."""
    model, mtp = f"vllm.models.qwen3_5.{vendor}.model", f"vllm.models.qwen3_5.{vendor}.mtp"
    if vendor == "generic":
        model, mtp = "vllm.model_executor.models.qwen3_5", "vllm.model_executor.models.qwen3_5_mtp"
    kinds = {"ForCausalLM": model, "ForConditionalGeneration": model, "MTP": mtp}
    names = {stem + kind: module for stem in ("Qwen3_5", "Qwen3_5Moe") for kind, module in kinds.items()}
    return "--model-class-overrides", json.dumps({name: f"{module}:{name}" for name, module in names.items()})


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """An interrupt inside `Popen` would leave a running server that nobody holds."""
    caught: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda received, frame: caught.append(received))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in caught:
            signal.raise_signal(received)


class Server:
    """A context manager. `env` is laid over an environment with no `RADIANCE_*` variable in it.

    `hooks` puts the shim on `PYTHONPATH`, ahead of the folders in `path`. Output and events go to `folder`.
    Unless it is `small`, the server has vLLM's default limits, and sizes its KV cache from the free memory.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *arguments: str,
        hooks: bool = True,
        env: Mapping[str, str] | None = None,
        path: Sequence[str | os.PathLike[str]] = (),
        gpu: bool = False,
        folder: Path | None = None,
        timeout: float = 600,
        small: bool = True,
    ) -> None:
        self.folder = folder or Path(tempfile.mkdtemp(prefix="radiance-server-"))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log_file, self.output_file = self.folder / "events.jsonl", self.folder / "output.txt"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", os.fspath(model)]
        self.command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "tiny"]
        if small:
            self.command += _SMALL
            self.command += [
                "--kv-cache-memory-bytes",
                "256M" if gpu else "64M",
                "--gpu-memory-utilization",
                "0.02",
            ]
        self.command += arguments
        self.environment = private_environment() if gpu else cpu_environment()
        entries = [boot.shim_folder()] * hooks + [*map(str, path), self.environment.get("PYTHONPATH", "")]
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        self.environment |= {"RADIANCE_LOG": str(self.log_file)} if hooks else {}
        self.environment |= env or {}
        self.timeout = timeout
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        with self.output_file.open("wb") as output, _signals_deferred():
            self.process = subprocess.Popen(
                self.command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that stop() reaches every worker
            )

    def wait_until_ready(self, tick: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + self.timeout
        while self.process is not None and self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _NO_PROXY.open(f"{self.url}/health", timeout=5):
                return
            tick()
            time.sleep(0.25)
        raise ServerError(f"vllm serve did not become ready. Its output ends:\n{self.output()[-6000:]}")

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is None:
            return
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def output(self) -> str:
        return self.output_file.read_text(errors="replace")

    def events(self, event: str | None = None, **fields: Any) -> list[records.Record]:
        """The logged events, or those with the given name and fields."""
        return records.select(self.log_file, event, fields)

    def get(self, route: str) -> str:
        with _NO_PROXY.open(self.url + route, timeout=self.timeout) as response:
            return response.read().decode()

    def post(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        """The JSON answer, if there is one."""
        data, headers = json.dumps(body or {}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, data, headers)
        try:
            with _NO_PROXY.open(request, timeout=self.timeout) as response:
                return json.loads(response.read() or "null")
        except OSError as error:
            answer = error.read().decode() if isinstance(error, urllib.error.HTTPError) else error
            raise ServerError(f"the request failed: {answer}\n{self.output()[-6000:]}") from error

    @contextlib.contextmanager
    def decoding(self, tokens: int) -> Iterator[None]:
        """Keeps a request decoding while the block runs, and fails if its `tokens` did not last that long."""
        body = {"model": "tiny", "prompt": [5], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with _NO_PROXY.open(request, timeout=self.timeout) as stream:
            stream.readline()
            before = self.metric("generation_tokens_total")
            yield
            if self.metric("generation_tokens_total") - before >= tokens:
                raise ServerError(f"{tokens} tokens were too few to decode beside the other requests")

    def metric(self, name: str) -> float:
        """The first sample of one of vLLM's metrics."""
        samples = (line.rpartition(" ") for line in self.get("/metrics").splitlines())
        return next(float(value) for labels, _, value in samples if labels.startswith(f"vllm:{name}{{"))

    def complete(self, prompt: str | list[int] | list[list[int]], **parameters: Any) -> dict[str, Any]:
        """The first choice of a greedy completion."""
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        return self.post("/v1/completions", body | parameters)["choices"][0]

    def logprobs(self, prompts: Sequence[str] = PROMPTS, steps: int = 4) -> list["Scores"]:
        """Each prompt's scores: those of its own tokens, and the top ones of some greedy decode steps."""
        scores = []
        for prompt in prompts:
            choice = self.complete(
                prompt, max_tokens=steps, logprobs=20, prompt_logprobs=0, return_tokens_as_token_ids=True
            )
            given = [
                {t: v["logprob"] for t, v in position.items()} for position in choice["prompt_logprobs"][1:]
            ]
            generated = choice["logprobs"]
            scores.append(
                {"prompt": given, "decode": generated["top_logprobs"], "tokens": generated["tokens"]}
            )
        return scores

    def shared_logprobs(self, prefix: int, steps: int = 4, beside: int = 400) -> list["Scores"]:
        """The scores of requests that arrive while another decodes. Most begin with the same `prefix` tokens."""

        def score(shared: int, own: int) -> Scores:
            prompt = [3 + (7 * at * at + at) % 250 for at in (*range(shared), *range(own, 2 * own))]
            options = {"max_tokens": steps, "logprobs": 20, "return_tokens_as_token_ids": True}
            generated = self.complete(prompt, **options)["logprobs"]
            return {"prompt": [], "decode": generated["top_logprobs"], "tokens": generated["tokens"]}

        with self.decoding(beside), ThreadPoolExecutor() as pool:
            first = score(prefix, 5)
            return [first, *pool.map(score, (prefix, 0, prefix), (6, 9, 1))]


Scores = dict[str, Any]


def logprob_gaps(ours: Sequence[Scores], theirs: Sequence[Scores]) -> list[float]:
    """The gap for every token that both scored in the same context, so up to where their greedy paths part."""
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        pairs = list(zip(a["prompt"], b["prompt"], strict=True))
        for step, pair in enumerate(zip(a["decode"], b["decode"], strict=True)):
            if a["tokens"][:step] == b["tokens"][:step]:
                pairs.append(pair)
        gaps += [abs(x[token] - y[token]) for x, y in pairs for token in x.keys() & y.keys()]
    return gaps
