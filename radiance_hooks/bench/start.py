"""The arguments of an arm's engine: the user's, over defaults that suit the job."""

import argparse
import copy
import dataclasses
import functools
import math
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from radiance_hooks import serve_arguments
from radiance_hooks.bench import traffic
from radiance_hooks.bench.cache import Demand, fix_cache
from radiance_hooks.bench.job import ArgumentError, BenchError, Job, Stock
from radiance_hooks.bench.presets import has_random_weights
from radiance_hooks.toolkit import graphs
from radiance_hooks.tuning import LOAD_TOKENS, apply_flags, graph_sizes_are_given, spelled, tuned_flags

_DRAFT_CHANCE = 0.765  # that one more draft is accepted. Three MTP drafts then give their usual 2.8 tokens.
SPARE_STEPS = 8  # for the scheduler to fill its pipeline, and to drain it
_SMALLEST_BUDGET = 2048  # the fewest tokens that a GPU server schedules in a step by default


@dataclasses.dataclass(frozen=True)
class Settled:
    given: argparse.Namespace
    flags: list[str]  # those of tuned stock, whether or not this arm has them
    demand: Demand | None  # None where the user has sized the cache


def settle(job: Job, further: tuple[str, ...], tuned: bool = False) -> Settled:
    if not current_platform.device_type:
        raise BenchError("vLLM finds no GPU")
    try:
        given = serve_arguments.parse(job.model, (*job.arguments, *further))
    except ValueError as error:
        raise ArgumentError(f"vLLM does not take the arguments: {error}") from None
    if job.skewed and not has_random_weights(given.load_format):
        raise ArgumentError("--skewed is for random weights")
    if job.rank_of:
        _leave_one_rank(given, job.rank_of)
    drafts = _drafts(given)
    given.speculative_config = {k.replace("-", "_"): v for k, v in (given.speculative_config or {}).items()}
    _fix_acceptance(given, drafts, 0 if job.trace else job.acceptance)
    model = functools.cache(lambda: EngineArgs.from_cli_args(copy.deepcopy(given)).create_model_config())
    prefill = max([*job.prefills, LOAD_TOKENS * bool(job.clients)])
    flags = {} if job.stock == Stock.DEFAULT else tuned_flags(given, model(), drafts, prefill, job.arguments)
    if tuned:
        apply_flags(flags, given)
    given.speculative_config = given.speculative_config or None
    batch = max(job.batches, default=0)
    demand = Demand(
        batch, _decoded_tokens(job, given, batch, drafts), job.clients, job.trace.longest if job.trace else 0
    )
    if job.trace:
        given.max_model_len = given.max_model_len or min(model().max_model_len, demand.shared + 64)
        if 0 < given.max_model_len < demand.shared:
            raise ArgumentError(
                f"the trace reaches {demand.shared} tokens, and the context ends at {given.max_model_len}"
            )
    elif given.max_model_len is None:
        limit = model().max_model_len
        if job.context > traffic.PROMPT_TOKENS and demand.decoded + 64 > limit:
            raise ArgumentError(
                f"--context {job.context} leaves too few of the model's {limit} tokens to decode"
            )
        given.max_model_len = max(max([*job.prefills, demand.decoded]) + 64, min(traffic.FULL_LENGTH, limit))
    elif job.batches and 0 < given.max_model_len <= job.context:
        raise ArgumentError(f"--context {job.context} does not fit --max-model-len {given.max_model_len}")
    if given.max_num_seqs is None:
        given.max_num_seqs = max(batch, *job.clients, traffic.SHARING_REQUESTS)
        _keep_graph_ceiling(given)
    is_extensible = getattr(given, "enable_extensible_kv_cache", None)  # which takes all memory that is free
    if not is_extensible:
        given.gpu_memory_utilization = 0.02  # with a cache of fixed size, only what must be free at the start
    if is_extensible or given.kv_cache_memory_bytes or given.num_gpu_blocks_override:
        return Settled(given, spelled(flags), None)
    given.kv_cache_memory_bytes = 2**26  # any figure keeps vLLM from claiming what is free
    return Settled(given, spelled(flags), demand)


def start_engine(settled: Settled) -> Any:
    """In this process."""
    if settled.demand:
        fix_cache(settled.demand)
    settled.given.disable_log_stats = True
    return LLMEngine.from_engine_args(EngineArgs.from_cli_args(settled.given), UsageContext.OPENAI_API_SERVER)


def _leave_one_rank(given: argparse.Namespace, ranks: int) -> None:
    others = given.pipeline_parallel_size * given.data_parallel_size
    if others > 1 or given.tensor_parallel_size not in (1, ranks) or given.distributed_executor_backend:
        raise ArgumentError(
            "--rank-of sets tensor parallelism and the executor, and takes no pipeline or data parallelism"
        )
    given.tensor_parallel_size, given.distributed_executor_backend = ranks, "radiance_hooks.one_rank.OneRank"


def _decoded_tokens(job: Job, given: argparse.Namespace, batch: int, drafts: int) -> int:
    """The length that a request reaches. The first of a batch decodes while the others' prompts are read."""
    budget = (given.max_num_batched_tokens or _SMALLEST_BUDGET) - batch * (drafts + 1)
    waiting = math.ceil(batch * job.context / max(budget, traffic.PROMPT_TOKENS))
    if job.context > traffic.PROMPT_TOKENS:  # with recurrent layers, vLLM cuts prompts at the ends of blocks
        waiting = 2 * waiting + batch
    return job.context + (job.steps + SPARE_STEPS + waiting) * (drafts + 1)


def _fix_acceptance(given: argparse.Namespace, drafts: int, tokens: float | None) -> None:
    """Random weights get hardly any draft accepted on their own."""
    config = given.speculative_config
    is_open = drafts and has_random_weights(given.load_format) and "rejection_sample_method" not in config
    if tokens and not is_open:
        raise ArgumentError("--acceptance is for random weights with drafts and no rejection_sample_method")
    if tokens and tokens > drafts + 1:
        raise ArgumentError(
            f"--acceptance is {tokens:g}, but {drafts} drafts give at most {drafts + 1} tokens"
        )
    if is_open and tokens != 0:
        usual = round(sum(_DRAFT_CHANCE**at for at in range(drafts + 1)), 1)
        config.update(rejection_sample_method="synthetic", synthetic_acceptance_length=tokens or usual)


def _keep_graph_ceiling(given: argparse.Namespace) -> None:
    """vLLM lowers its largest CUDA graph to twice `max_num_seqs`. A server's default is too high for that."""
    if graph_sizes_are_given(given):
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
