"""One arm's engine and its measurements. It lives in the arm's process."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from radiance_hooks.bench import probes, start, traffic
from radiance_hooks.bench.job import SCORED_STEPS, Arm, BenchError, Job
from radiance_hooks.bench.measurer import Measurer, Timeline
from radiance_hooks.bench.sampling import GREEDY, Sampling
from radiance_hooks.bench.traffic import PROMPT_TOKENS

_PROFILED_STEPS = 8


class Engine(Measurer):
    def __init__(self, job: Job, arm: Arm, tell_flags: Callable[[list[str]], None]) -> None:
        settled = start.settle(job, arm.arguments, arm.tuned)
        tell_flags(settled.flags)
        self._job, self._engine = job, start.start_engine(settled)
        self._ids, self._dice = map(str, itertools.count()), random.Random(0)
        self._begin()

    def _warm_up(self) -> None:
        job, scheduler = self._job, self._engine.vllm_config.scheduler_config
        if max(job.batches) > scheduler.max_num_seqs or max(job.prefills) >= self._most_tokens:
            raise BenchError("a batch is above --max-num-seqs, or a prefill does not fit --max-model-len")
        self._prompts = self._texts(lambda text: self._engine.get_tokenizer().encode(text))
        for batch, sampling in itertools.product(job.batches, job.samplings):
            self.decode(batch, min(job.steps, 8), sampling)
        for tokens in job.prefills:
            self._prefill(tokens)
        super()._warm_up()

    def hooks(self) -> list[dict[str, Any]]:
        """Each hook's status in this process, and then in each worker."""
        return [probes.hooks(), *self._ask_workers("hooks")]

    def wake(self) -> None:
        self.decode(self._job.batches[0], self._job.steps, self._job.samplings[0])

    def decode(self, batch: int, steps: int, sampling: Sampling) -> tuple[float, float]:
        """A step's median milliseconds, and the tokens that it gives a request."""
        with self._decoding(batch, sampling) as step:
            times, tokens = zip(*itertools.islice(step, steps), strict=True)
        return statistics.median(times), statistics.mean(tokens) / batch

    def prefill(self, tokens: int) -> float:
        return statistics.median(self._prefill(tokens) for _ in range(min(3, self._job.steps)))

    def _run(self, clients: int, lengths: list[traffic.Lengths], sampling: Sampling) -> list[Timeline]:
        waiting = [(self._fresh_prompt(prompt), output) for prompt, output in lengths]
        timelines: dict[str, Timeline] = {}
        running = 0
        while waiting or running:
            while waiting and running < clients:
                (prompt, output), now = waiting.pop(), time.perf_counter()
                request = self._add(prompt, sampling, max_tokens=output, output_kind=RequestOutputKind.DELTA)
                timelines[request], running = [now], running + 1
            results, now = self._engine.step(), time.perf_counter()
            for result in results:
                timelines[result.request_id].append(now)
                running -= result.finished
        return list(timelines.values())

    def kernels(self, batch: int) -> list[tuple[str, float, float]]:
        """Each kernel's launches and microseconds in a decode step of the first worker."""
        steps = min(_PROFILED_STEPS, self._job.steps)
        with self._decoding(batch, self._job.samplings[0]) as step:
            self._ask_workers("start_profile")
            list(itertools.islice(step, steps))
            rows = self._ask_workers("stop_profile")[0]
        return [(name, launches / steps, microseconds / steps) for name, launches, microseconds in rows]

    def prefill_kernels(self, tokens: int) -> list[tuple[str, float, float]]:
        self._add(self._fresh_prompt(tokens), self._job.samplings[0], max_tokens=1)
        self._ask_workers("start_profile")
        self._drain()
        return self._ask_workers("stop_profile")[0]

    def scores(self) -> list[dict[str, Any]]:
        """Log-probabilities for `logprob_gaps`. Each prompt runs alone, so that it decodes in the batch-1 graph."""
        steps, scores = min(SCORED_STEPS, self._job.steps), []
        with self._rejecting_fixed_drafts():
            for text in self._prompts:
                self._add(text[:PROMPT_TOKENS], GREEDY, max_tokens=steps, logprobs=20, prompt_logprobs=0)
                scores.append(scores_of(self._drain()[-1]))
        return scores

    def shared_scores(self) -> list[dict[str, Any]]:
        """The scores of requests that share prefixes and arrive while others decode.

        Each may only repeat its prompt's last token. Greedy paths of two arms would part after a few steps, and
        leave nothing to compare. The log-probabilities are the model's own, from before that restriction.
        """
        requests, results = [], []
        with self._rejecting_fixed_drafts():
            for prompt, output, pause in traffic.shared_prefixes(self._words, self._most_tokens):
                last_token = prompt[-1:]
                requests.append(
                    self._add(prompt, GREEDY, max_tokens=output, logprobs=20, allowed_token_ids=last_token)
                )
                for _ in range(pause):
                    results += self._engine.step()
            last = {result.request_id: result for result in results + self._drain()}
        return [scores_of(last[request]) for request in requests]

    def _prefill(self, tokens: int) -> float:
        self._add(self._fresh_prompt(tokens), self._job.samplings[0], max_tokens=1)
        began = time.perf_counter()
        self._drain()
        return 1e3 * (time.perf_counter() - began)

    @contextlib.contextmanager
    def _decoding(self, batch: int, sampling: Sampling) -> Iterator[Iterator[tuple[float, int]]]:
        """Gives the milliseconds and new tokens of each step, from when all requests are decoding."""
        options = {
            "max_tokens": self._most_tokens - self._job.context,
            "output_kind": RequestOutputKind.DELTA,
        }
        requests = [self._add(self._prompt(at), sampling, **options) for at in range(batch)]

        def full_steps() -> Iterator[tuple[float, int]]:
            while self._engine.get_num_unfinished_requests() == batch:
                began = time.perf_counter()
                results = self._engine.step()
                elapsed = 1e3 * (time.perf_counter() - began)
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

    def _prompt(self, request: int) -> list[int]:
        """A long prompt starts with random tokens, so that no two requests share a block of the prefix cache."""
        text, tokens = self._prompts[request % len(self._prompts)], min(self._job.context, PROMPT_TOKENS)
        first = request // len(self._prompts) % len(text)
        filler = traffic.random_prompt(
            random.Random(f"filler {request}"), self._words, self._job.context - tokens
        )
        return filler + list(itertools.islice(itertools.cycle(text), first, first + tokens))

    def _fresh_prompt(self, tokens: int) -> list[int]:
        """A prompt that the prefix cache has not seen."""
        return traffic.random_prompt(self._dice, self._words, tokens)

    def _add(self, prompt: list[int], sampling: Sampling, prefix: str = "", **options: Any) -> str:
        request = prefix + next(self._ids)
        parameters = SamplingParams(**sampling.settings, ignore_eos=True, detokenize=False, **options)
        self._engine.add_request(request, {"prompt_token_ids": prompt}, parameters)
        return request

    def _drain(self) -> list[Any]:
        results = []
        while self._engine.has_unfinished_requests():
            results += self._engine.step()
        return results

    def _ask_workers(self, probe: str, *arguments: object) -> list[Any]:
        return self._engine.collective_rpc(getattr(probes, probe), args=arguments)


def scores_of(result: Any) -> dict[str, Any]:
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
