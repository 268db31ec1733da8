"""The engine of `bench --trace`. The model does all its work, and its tokens are then replaced by the recorded ones."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.sampling_params import RequestOutputKind

from radiance_hooks.bench import traces
from radiance_hooks.bench.engine import Engine
from radiance_hooks.bench.job import BenchError
from radiance_hooks.bench.sampling import Sampling

_WARM_UP_OUTPUT = 200  # tokens
_BEYOND = 256  # places behind the last token, which steps that were scheduled ahead may read


class Replay(Engine):
    def _warm_up(self) -> None:
        self._prompts = self._texts(lambda text: self._engine.get_tokenizer().encode(text))
        assert self._job.trace
        _, self._tokens, self._answers = self._job.trace
        self._engine.collective_rpc(hold_to_trace, args=(self._tokens, self._answers))
        self.wake()

    def wake(self) -> None:
        answer = self._answers[0]
        short = answer._replace(end=min(answer.end, answer.first + _WARM_UP_OUTPUT))
        self._replay(1, [short], self._job.load_samplings[0])

    def load(self, clients: int, sampling: Sampling) -> tuple[float, ...]:
        """The milliseconds for each token of one request, from its first token on."""
        return (self._replay(clients, self._answers * -(-clients // len(self._answers)), sampling),)

    def _replay(self, clients: int, answers: list[traces.Answer], sampling: Sampling) -> float:
        waiting, seconds, counted = answers[::-1], 0.0, 0
        running: dict[str, tuple[list[int], float | None]] = {}  # the tokens to come, and when the last came
        while waiting or running:
            while waiting and len(running) < clients:
                start, first, end = waiting.pop()
                options = {"max_tokens": end - first, "output_kind": RequestOutputKind.DELTA}
                request = self._add(self._tokens[start:first], sampling, f"trace {start} ", **options)
                running[request] = self._tokens[first:end], None
            results, now = self._engine.step(), time.perf_counter()
            for result in results:
                (expected, before), tokens = running.pop(result.request_id), list(result.outputs[0].token_ids)
                if tokens != expected[: len(tokens)]:
                    raise BenchError("its tokens are not the recorded ones")
                if before is not None:
                    seconds, counted = seconds + now - before, counted + len(tokens)
                if not result.finished:
                    running[result.request_id] = expected[len(tokens) :], now
        return 1e3 * seconds / counted


def hold_to_trace(worker: Any, tokens: list[int], answers: list[traces.Answer]) -> None:
    runner = worker.model_runner
    if not hasattr(runner, "req_states"):
        raise BenchError(f"--trace does not support the model runner {type(runner).__name__}")
    held = _Held(runner)
    runner.sample = functools.partial(held.sample, runner.sample, held.on_device(tokens))
    # A drafter without a model only looks tokens up, so its drafts need no modelling.
    if hasattr(runner.speculator, "draft_model_config"):
        window = getattr(runner.speculator.draft_model_config.hf_config, "sliding_window", None) or len(
            tokens
        )
        drafts = held.on_device(traces.modelled_drafts(tokens, answers, window))
        drafter = getattr(runner.speculator, "radiance_lookup", runner.speculator)
        drafter.propose = functools.partial(held.propose, drafter.propose, drafts)


class _Held:
    """Overwrites tokens with the recorded ones, in place because a CUDA graph may read them.

    Requests that are not from the trace are left alone.
    """

    def __init__(self, runner: Any) -> None:
        self._states, self._places = runner.req_states, torch.arange(_BEYOND, device=runner.device)
        self._starts = functools.lru_cache(1)(
            lambda names: self.on_device([int(n.split()[1]) for n in names])
        )

    def on_device(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values + [0] * _BEYOND).to(self._places.device, non_blocking=True)

    def sample(
        self, inner: Callable[..., Any], recorded: torch.Tensor, hidden: Any, batch: Any, *rest: Any
    ) -> Any:
        result = output, sampled, rejected = inner(hidden, batch, *rest)
        if batch.req_ids[0].startswith("trace "):
            tokens = output.sampled_token_ids
            tokens.copy_(self._next(recorded, batch, tokens.shape[1]))
            if batch.num_draft_tokens:
                drafts, count = self._states.draft_tokens[batch.idx_mapping], batch.cu_num_logits.diff() - 1
                width = tokens.shape[1] - 1
                is_right = (drafts[:, :width] == tokens[:, :width]) & (self._places[:width] < count[:, None])
                accepted, decodes = is_right.cumprod(1).sum(1), sampled > 0
                sampled.copy_(decodes * (accepted + 1))
                rejected.copy_(decodes * (count - accepted))
        return result

    def propose(
        self, inner: Callable[..., Any], modelled: torch.Tensor, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        drafts = inner(batch, *args, **kwargs)
        if batch.req_ids[0].startswith("trace "):
            drafts.copy_(self._next(modelled, batch, drafts.shape[1]))
        return drafts

    def _next(self, tokens: torch.Tensor, batch: Any, count: int) -> torch.Tensor:
        first = (
            self._starts(tuple(batch.req_ids))[: batch.num_reqs]
            + self._states.total_len.gpu[batch.idx_mapping]
        )
        return tokens[first[:, None] + self._places[:count]]
