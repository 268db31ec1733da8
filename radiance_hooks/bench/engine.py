"""One arm's engine and its measurements. It lives in the arm's process."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from radiance_hooks.bench import probes
from radiance_hooks.bench.job import SCORED_STEPS, BenchError, Job
from radiance_hooks.bench.start import PROMPT_TOKENS, start_engine

_TEXTS = (
    "A river finds its way to the sea by always taking the lowest path, and over many thousands of years it",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= right[0]:\n",
    "To bake a simple loaf of bread you need flour, water, salt and yeast. First, weigh the flour, and then",
    "Question: a train covers 180 km in two hours. How far does it go in five? Answer: let us work it out.",
)
_PROFILED_STEPS = 8


class Engine:
    def __init__(self, job: Job, arguments: tuple[str, ...]) -> None:
        self._job, self._engine = job, start_engine(job, arguments)
        self._ids = map(str, itertools.count())
        config = self._engine.vllm_config
        self._most_tokens = config.model_config.max_model_len
        if max(job.batches) > config.scheduler_config.max_num_seqs or max(job.prefills) >= self._most_tokens:
            raise BenchError("a batch is above --max-num-seqs, or a prefill does not fit --max-model-len")
        if config.model_config.skip_tokenizer_init:
            words = config.model_config.get_vocab_size()
            self._texts = [
                [(7919 * (seed + 4 * at)) % words for at in range(PROMPT_TOKENS)] for seed in range(4)
            ]
        else:
            self._texts = [self._engine.get_tokenizer().encode(text) for text in _TEXTS]
        self._ask_workers(probes.forget_loading)
        for batch in job.batches:
            self.decode(batch, min(job.steps, 8))
        for tokens in job.prefills:
            self._prefill(tokens)

    def hooks(self) -> list[dict[str, Any]]:
        """Each hook's status in this process, and then in each worker."""
        return [probes.hooks(), *self._ask_workers(probes.hooks)]

    def machine(self) -> dict[str, str]:
        return self._ask_workers(probes.machine)[0]

    def memory(self) -> tuple[int, int] | None:
        """That of the fullest worker, or None without a card."""
        return max(filter(None, self._ask_workers(probes.memory)), default=None)

    def decode(self, batch: int, steps: int) -> tuple[float, float]:
        """A step's median milliseconds, and the tokens that it gives a request."""
        with self._decoding(batch) as step:
            times, tokens = zip(*itertools.islice(step, steps), strict=True)
        return statistics.median(times), statistics.mean(tokens) / batch

    def prefill(self, tokens: int) -> float:
        return statistics.median(self._prefill(tokens) for _ in range(min(3, self._job.steps)))

    def kernels(self, batch: int) -> list[tuple[str, float, float]]:
        """Each kernel's launches and microseconds in a decode step of the first worker."""
        steps = min(_PROFILED_STEPS, self._job.steps)
        with self._decoding(batch) as step:
            self._ask_workers(probes.start_profile)
            list(itertools.islice(step, steps))
            rows = self._ask_workers(probes.stop_profile)[0]
        return [(name, launches / steps, microseconds / steps) for name, launches, microseconds in rows]

    def scores(self) -> list[dict[str, Any]]:
        """For `logprob_gaps`. Each prompt runs alone, so that its decode steps take the batch-1 graph."""
        steps, scores = min(SCORED_STEPS, self._job.steps), []
        for text in self._texts:
            self._add(text[:PROMPT_TOKENS], max_tokens=steps, logprobs=20, prompt_logprobs=0)
            result = self._drain()
            given, generated = (
                [{token: entry.logprob for token, entry in position.items()} for position in positions]
                for positions in (result.prompt_logprobs[1:], result.outputs[0].logprobs)
            )
            scores.append({"prompt": given, "decode": generated, "tokens": list(result.outputs[0].token_ids)})
        return scores

    def _prefill(self, tokens: int) -> float:
        self._engine.reset_prefix_cache()
        self._add(self._prompt(0, tokens), max_tokens=1)
        start = time.perf_counter()
        self._drain()
        return 1e3 * (time.perf_counter() - start)

    @contextlib.contextmanager
    def _decoding(self, batch: int) -> Iterator[Iterator[tuple[float, int]]]:
        """Gives the milliseconds and new tokens of each step, from when all requests are decoding."""
        options = {"max_tokens": self._most_tokens - PROMPT_TOKENS, "output_kind": RequestOutputKind.DELTA}
        requests = [self._add(self._prompt(at, PROMPT_TOKENS), **options) for at in range(batch)]

        def full_steps() -> Iterator[tuple[float, int]]:
            while self._engine.get_num_unfinished_requests() == batch:
                start = time.perf_counter()
                results = self._engine.step()
                elapsed = 1e3 * (time.perf_counter() - start)
                if len(results) == batch:
                    yield elapsed, sum(len(result.outputs[0].token_ids) for result in results)
            raise BenchError(
                f"{batch} requests did not decode side by side for long enough. Raise --max-model-len,"
                " --max-num-batched-tokens or --kv-cache-memory-bytes"
            )

        steps = full_steps()
        list(itertools.islice(steps, 2))  # the first ends a prefill
        yield steps
        self._engine.abort_request(requests)
        for _ in range(2):  # steps that were already scheduled
            self._engine.step()

    def _prompt(self, request: int, tokens: int) -> list[int]:
        text = self._texts[request % len(self._texts)]
        first = request // len(self._texts) % len(text)
        return list(itertools.islice(itertools.cycle(text), first, first + tokens))

    def _add(self, prompt: list[int], **options: Any) -> str:
        request = next(self._ids)
        sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        self._engine.add_request(request, {"prompt_token_ids": prompt}, sampling)
        return request

    def _drain(self) -> Any:
        """The last result."""
        results = []
        while self._engine.has_unfinished_requests():
            results += self._engine.step()
        return results[-1]

    def _ask_workers(self, probe: Any) -> list[Any]:
        return self._engine.collective_rpc(probe)
