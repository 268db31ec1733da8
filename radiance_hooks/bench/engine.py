"""One arm's engine and its measurements. It lives in the arm's process."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from radiance_hooks.bench import probes, traffic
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
        self._words, self._dice = config.model_config.get_vocab_size(), random.Random(0)
        if config.model_config.skip_tokenizer_init:
            self._texts = [
                [(7919 * (seed + 4 * at)) % self._words for at in range(PROMPT_TOKENS)] for seed in range(4)
            ]
        else:
            self._texts = [self._engine.get_tokenizer().encode(text) for text in _TEXTS]
        self._ask_workers(probes.forget_loading)
        for batch in job.batches:
            self.decode(batch, min(job.steps, 8))
        for tokens in job.prefills:
            self._prefill(tokens)
        for clients in job.clients:  # the lengths that will be timed, so that nothing compiles then
            self.load(clients)

    def hooks(self) -> list[dict[str, Any]]:
        """Each hook's status in this process, and then in each worker."""
        return [probes.hooks(), *self._ask_workers(probes.hooks)]

    def machine(self) -> dict[str, str]:
        return self._ask_workers(probes.machine)[0]

    def missing(self) -> list[str]:
        return self._ask_workers(probes.missing)[0]

    def settings(self) -> dict[str, Any]:
        """What vLLM made of the arguments and its defaults."""
        config = self._engine.vllm_config
        return {
            "max_model_len": self._most_tokens,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "largest_graph": config.compilation_config.max_cudagraph_capture_size,
            "prefix_caching": config.cache_config.enable_prefix_caching,
            "extensible_kv_cache": bool(getattr(config.cache_config, "enable_extensible_kv_cache", False)),
        }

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

    def load(self, clients: int) -> tuple[float, float, float]:
        """Milliseconds: for each token generated, to the median first token, and the 99th-percentile gap.

        Each client sends its next request when its last has finished. The requests sample, as a server's do.
        """
        lengths = traffic.mixed_lengths(clients, self._most_tokens)
        waiting = [(self._fresh_prompt(prompt), output) for prompt, output in lengths]
        sent: dict[str, float] = {}
        heard: dict[str, float] = {}
        first_tokens, gaps = [], []
        start = time.perf_counter()
        while waiting or sent:
            while waiting and len(sent) < clients:
                prompt, output = waiting.pop()
                now = time.perf_counter()
                sent[
                    self._add(prompt, max_tokens=output, temperature=1, output_kind=RequestOutputKind.DELTA)
                ] = now
            results, now = self._engine.step(), time.perf_counter()
            for result in results:
                request = result.request_id
                if request in heard:
                    gaps.append(now - heard[request])
                else:
                    first_tokens.append(now - sent[request])
                heard[request] = now
                if result.finished:
                    del sent[request]
        each_token = (time.perf_counter() - start) / sum(output for _, output in lengths)
        slow_gap = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
        return 1e3 * each_token, 1e3 * statistics.median(first_tokens), 1e3 * slow_gap

    def kernels(self, batch: int) -> list[tuple[str, float, float]]:
        """Each kernel's launches and microseconds in a decode step of the first worker."""
        steps = min(_PROFILED_STEPS, self._job.steps)
        with self._decoding(batch) as step:
            self._ask_workers(probes.start_profile)
            list(itertools.islice(step, steps))
            rows = self._ask_workers(probes.stop_profile)[0]
        return [(name, launches / steps, microseconds / steps) for name, launches, microseconds in rows]

    def prefill_kernels(self, tokens: int) -> list[tuple[str, float, float]]:
        self._add(self._fresh_prompt(tokens), max_tokens=1)
        self._ask_workers(probes.start_profile)
        self._drain()
        return self._ask_workers(probes.stop_profile)[0]

    def scores(self) -> list[dict[str, Any]]:
        """For `logprob_gaps`. Each prompt runs alone, so that its decode steps take the batch-1 graph."""
        steps, scores = min(SCORED_STEPS, self._job.steps), []
        for text in self._texts:
            self._add(text[:PROMPT_TOKENS], max_tokens=steps, logprobs=20, prompt_logprobs=0)
            scores.append(_scores_of(self._drain()[-1]))
        return scores

    def shared_scores(self) -> list[dict[str, Any]]:
        """The scores of requests that share prefixes and arrive while others decode.

        Each may only repeat its prompt's last token. Greedy paths of two arms would part after a few steps, and
        leave nothing to compare. The log-probabilities are the model's own, from before that restriction.
        """
        requests, results = [], []
        for prompt, output, pause in traffic.shared_prefixes(self._words, self._most_tokens):
            requests.append(self._add(prompt, max_tokens=output, logprobs=20, allowed_token_ids=prompt[-1:]))
            for _ in range(pause):
                results += self._engine.step()
        last = {result.request_id: result for result in results + self._drain()}
        return [_scores_of(last[request]) for request in requests]

    def _prefill(self, tokens: int) -> float:
        self._add(self._fresh_prompt(tokens), max_tokens=1)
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

    def _fresh_prompt(self, tokens: int) -> list[int]:
        """One that the prefix cache has not seen."""
        return traffic.random_prompt(self._dice, self._words, tokens)

    def _add(self, prompt: list[int], temperature: float = 0, **options: Any) -> str:
        request = next(self._ids)
        sampling = SamplingParams(temperature=temperature, ignore_eos=True, detokenize=False, **options)
        self._engine.add_request(request, {"prompt_token_ids": prompt}, sampling)
        return request

    def _drain(self) -> list[Any]:
        results = []
        while self._engine.has_unfinished_requests():
            results += self._engine.step()
        return results

    def _ask_workers(self, probe: Any) -> list[Any]:
        return self._engine.collective_rpc(probe)


def _scores_of(result: Any) -> dict[str, Any]:
    given, generated = (
        [{token: entry.logprob for token, entry in position.items()} for position in positions]
        for positions in ((result.prompt_logprobs or [])[1:], result.outputs[0].logprobs)
    )
    return {
        "prompt": given,
        "decode": generated,
        "tokens": list(result.outputs[0].token_ids),
        "prompt_tokens": len(result.prompt_token_ids),
        "cached_tokens": result.num_cached_tokens or 0,
    }
