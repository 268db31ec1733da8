"""Starts vLLM's engine in this process, with the user's arguments over defaults that suit the job."""

import argparse
import functools
import math
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine import core
from vllm.v1.engine.llm_engine import LLMEngine

from radiance_hooks.bench.job import ArgumentError, BenchError, Job

PROMPT_TOKENS = 32  # of a request whose decode steps are timed
SPARE_STEPS = 8  # for the scheduler to fill its pipeline, and to drain it
_LARGEST_GRAPH = 512  # tokens: as far as vLLM captures by default


class _Parser(FlexibleArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise ArgumentError("`vllm serve --help=all` describes vLLM's arguments")

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"vLLM's engine does not take the arguments: {message}")


def start_engine(job: Job, further: tuple[str, ...]) -> Any:
    if not current_platform.device_type:
        raise BenchError("vLLM finds no GPU")
    given = EngineArgs.add_cli_args(_Parser()).parse_args(["--model", job.model, *job.arguments, *further])
    drafts = _drafts(given)
    batches = 1, *job.batches  # a server has a graph for one request too, and the scores are taken in it
    graphs = {batch * tokens for batch in batches for tokens in (1, drafts + 1)}
    graphs |= {tokens for tokens in job.prefills if tokens <= _LARGEST_GRAPH}
    budget = max(*job.prefills, *graphs, PROMPT_TOKENS)
    waiting = math.ceil(max(job.batches) * PROMPT_TOKENS / max(budget - max(graphs), PROMPT_TOKENS))
    longest = PROMPT_TOKENS + (job.steps + SPARE_STEPS + waiting) * (drafts + 1)
    _set_unless_given(
        given,
        enable_prefix_caching=False,
        max_model_len=max(*job.prefills, longest) + 64,
        max_num_seqs=max(job.batches),
        max_num_batched_tokens=budget,
    )
    chosen = given.compilation_config
    limits = (
        given.max_cudagraph_capture_size,
        chosen.cudagraph_capture_sizes,
        chosen.max_cudagraph_capture_size,
    )
    if not any(limits) and not given.enforce_eager:
        _set_unless_given(given, cudagraph_capture_sizes=sorted(graphs))
    if not given.kv_cache_memory_bytes and not given.num_gpu_blocks_override:
        given.kv_cache_memory_bytes = 2**26  # any figure keeps vLLM from claiming what is free
        core.get_kv_cache_configs = functools.partial(
            _plan_cache, core.get_kv_cache_configs, max(job.batches), longest
        )
    given.gpu_memory_utilization = 0.02  # with a cache of fixed size, only what must be free at the start
    given.disable_log_stats = True
    return LLMEngine.from_engine_args(EngineArgs.from_cli_args(given), UsageContext.OPENAI_API_SERVER)


def _drafts(given: argparse.Namespace) -> int:
    """The graphs and the cache are sized before vLLM could look the number up in the model."""
    config = {key.replace("-", "_"): value for key, value in (given.speculative_config or {}).items()}
    method, model, tokens = (getattr(given, f"spec_{name}", None) for name in ("method", "model", "tokens"))
    drafts = tokens or config.get("num_speculative_tokens") or 0
    if (config or method or model) and not drafts:
        raise ArgumentError("with speculative decoding, give num_speculative_tokens or --spec-tokens")
    return drafts


def _set_unless_given(given: argparse.Namespace, **defaults: object) -> None:
    for name, value in defaults.items():
        if getattr(given, name) is None:
            setattr(given, name, value)


def _plan_cache(
    plan: Any, requests: int, tokens: int, config: Any, layers: Any, memory: Any, *rest: Any
) -> Any:
    """Just enough blocks for `requests` of `tokens` each, or for one of the greatest length."""
    plenty = [2**42] * len(memory)
    draft = plan(config, layers, plenty, *rest)[0]

    def blocks(length: int) -> int:
        greatest, config.model_config.max_model_len = config.model_config.max_model_len, length
        fitting = get_max_concurrency_for_kv_cache_config(config, draft)
        config.model_config.max_model_len = greatest
        return round(draft.num_blocks / fitting)

    one = blocks(config.model_config.max_model_len)
    config.cache_config.num_gpu_blocks_override = max(requests * blocks(tokens), one) + one + 1
    return plan(config, layers, plenty, *rest)
