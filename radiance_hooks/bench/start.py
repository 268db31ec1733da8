"""Starts vLLM's engine in this process, with the user's arguments over defaults that suit the job."""

import argparse
import copy
import dataclasses
import functools
import math
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine import core
from vllm.v1.engine.llm_engine import LLMEngine

from radiance_hooks import serve_arguments
from radiance_hooks.bench import traffic
from radiance_hooks.bench.job import ArgumentError, BenchError, Job
from radiance_hooks.binding import compat
from radiance_hooks.toolkit import graphs

PROMPT_TOKENS = 32  # of a request whose decode steps are timed
SPARE_STEPS = 8  # for the scheduler to fill its pipeline, and to drain it
_SMALLEST_BUDGET = 2048  # the fewest tokens that a GPU server schedules in a step by default


def start_engine(job: Job, further: tuple[str, ...]) -> Any:
    if not current_platform.device_type:
        raise BenchError("vLLM finds no GPU")
    try:
        given = serve_arguments.parse(job.model, (*job.arguments, *further))
    except ValueError as error:
        raise ArgumentError(f"vLLM does not take the arguments: {error}") from None
    drafts = _drafts(given)
    budget = (given.max_num_batched_tokens or _SMALLEST_BUDGET) - max(job.batches) * (drafts + 1)
    waiting = math.ceil(max(job.batches) * PROMPT_TOKENS / max(budget, PROMPT_TOKENS))
    longest = PROMPT_TOKENS + (job.steps + SPARE_STEPS + waiting) * (drafts + 1)
    if given.max_model_len is None:
        limit = EngineArgs.from_cli_args(copy.deepcopy(given)).create_model_config().max_model_len
        given.max_model_len = max(max(*job.prefills, longest) + 64, min(traffic.FULL_LENGTH, limit))
    if given.max_num_seqs is None:
        given.max_num_seqs = max(*job.batches, *job.clients, traffic.SHARING_REQUESTS)
        _keep_graph_ceiling(given)
    if not getattr(given, "enable_extensible_kv_cache", None):  # which takes all memory that is free
        if not given.kv_cache_memory_bytes and not given.num_gpu_blocks_override:
            given.kv_cache_memory_bytes = 2**26  # any figure keeps vLLM from claiming what is free
            plan = compat.cache_planner(core)
            setattr(core, plan.__name__, functools.partial(_plan_cache, plan, job, longest, drafts))
        given.gpu_memory_utilization = 0.02  # with a cache of fixed size, only what must be free at the start
    given.disable_log_stats = True
    return LLMEngine.from_engine_args(EngineArgs.from_cli_args(given), UsageContext.OPENAI_API_SERVER)


def _keep_graph_ceiling(given: argparse.Namespace) -> None:
    """vLLM lowers its largest CUDA graph to twice `max_num_seqs`. A server's default is too high for that."""
    chosen = *vars(given).items(), *vars(given.compilation_config).items()
    if given.enforce_eager or any(value for name, value in chosen if "cudagraph_capture" in name):
        return
    graphs.note_choice(given.compilation_config)  # the hooks are to take what follows for vLLM's default
    if not current_platform.is_cuda() or not current_platform.is_device_capability_family(100):
        given.max_cudagraph_capture_size = 512
    elif not hasattr(type(current_platform), "get_cudagraph_capture_defaults"):
        given.max_cudagraph_capture_size = 1024  # later releases size Blackwell's prefill graphs on their own


def _drafts(given: argparse.Namespace) -> int:
    """The context and the cache are sized before vLLM could look the number up in the model."""
    config = {key.replace("-", "_"): value for key, value in (given.speculative_config or {}).items()}
    method, model, tokens = (getattr(given, f"spec_{name}", None) for name in ("method", "model", "tokens"))
    drafts = tokens or config.get("num_speculative_tokens") or 0
    if (config or method or model) and not drafts:
        raise ArgumentError("with speculative decoding, give num_speculative_tokens or --spec-tokens")
    return drafts


def _plan_cache(
    plan: Any, job: Job, decoded: int, drafts: int, config: Any, layers: Any, memory: Any, *rest: Any
) -> Any:
    """Just enough blocks for the measure that needs most. A request of a batch has `decoded` tokens."""
    plenty, context = [2**42] * len(memory), config.model_config.max_model_len
    draft = plan(config, layers, plenty, *rest)[0]

    def only(groups: list[Any]) -> Any:
        return dataclasses.replace(draft, kv_cache_groups=groups)

    def at_most(length: int, groups: list[Any]) -> int:
        """The blocks that vLLM allows for one request."""
        config.model_config.max_model_len = length
        fitting = get_max_concurrency_for_kv_cache_config(config, only(groups)) if groups else math.inf
        config.model_config.max_model_len = context
        return round(draft.num_blocks / fitting)

    attention = [group for group in draft.kv_cache_groups if not only([group]).has_mamba_layers]
    recurrent = len(draft.kv_cache_groups) - len(attention)

    def blocks(length: int) -> int:
        """vLLM allows for more recurrent states than a request holds, and two arms might then not fit.

        With prefix caching, a request holds one further state while it crosses the end of a block.
        """
        crosses = bool(config.cache_config.enable_prefix_caching) and length >= config.cache_config.block_size
        return at_most(length, attention) + recurrent * (1 + drafts + crosses)

    sharing = traffic.shared_prefixes(config.model_config.get_vocab_size(), context)
    needs = [max(job.batches) * blocks(decoded), at_most(context, draft.kv_cache_groups)]
    needs.append(sum(blocks(len(request.prompt) + request.output) for request in sharing))
    for clients in job.clients:
        lengths = sorted(map(sum, traffic.mixed_lengths(clients, context)))
        needs.append(sum(map(blocks, lengths[-clients:])))
    config.cache_config.num_gpu_blocks_override = max(needs) + blocks(decoded) + 1
    return plan(config, layers, plenty, *rest)
