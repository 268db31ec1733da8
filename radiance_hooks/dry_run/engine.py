"""vLLM's engine with one worker only, which reads no weights and never runs the model."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

import wrapt
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched import scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu_worker import Worker

from radiance_hooks import noop, serve_arguments
from radiance_hooks.binding import compat
from radiance_hooks.dry_run import tensors
from radiance_hooks.one_rank import OneRank
from radiance_hooks.race import contest
from radiance_hooks.toolkit import checks

_KV_CACHE = 1 << 38  # bytes of address space, enough for any context
_FIXED = {
    name: value for name, value in serve_arguments.ENGINE_ALONE.items() if name != "language_model_only"
}
raced: set[str] = set()  # the hooks that a race at load may still leave out
# These run once for each expert of each layer, which would take minutes.
_REPACKERS = {
    "vllm._custom_ops": {"gptq_marlin_moe_repack", "awq_marlin_moe_repack"},
    "vllm.model_executor.layers.quantization.utils.marlin_utils": {"marlin_permute_scales"},
    "vllm.model_executor.layers.quantization.utils.marlin_utils_fp4": {
        "marlin_permute_scales",
        "nvfp4_marlin_process_scales",
        "_repack_marlin_experts",
    },
}


class _NoWeights(BaseModelLoader):
    download_model = noop

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Scales become 1, since vLLM marks those that it has yet to load. The large tensors stay zero."""
        for parameter in model.parameters():
            parameter.data.fill_(parameter.is_floating_point())


class _WithoutRuns(OneRank):
    def determine_available_memory(self) -> list[int]:
        return [_KV_CACHE] * self.vllm_config.parallel_config.world_size

    def compile_or_warm_up_model(self) -> list[Any]:
        if compat.is_compiled(self.driver_worker.get_model()):
            envs.compile_factors()  # the first thing that a compilation asks for
        return []


def warm_up() -> None:
    """Does the slow work that is the same for every model and all arguments."""
    serve_arguments.parse("", ())
    if current_platform.is_cuda():
        with contextlib.suppress(Exception):  # vLLM will meet the error again if it needs the library
            importlib.import_module("flashinfer")


def configure(model: str, arguments: Sequence[str]) -> Any:
    """The config that `vllm serve` would make of these arguments, for a server that takes only token ids."""
    registry._run_in_subprocess = lambda inspect: inspect()  # a child would not believe in the card
    given = serve_arguments.parse(model, arguments, **_FIXED)
    settings = AsyncEngineArgs.from_cli_args(given)
    settings.compilation_config.cudagraph_mm_encoder = False  # vLLM refuses it without the vision tower
    return settings.create_engine_config(UsageContext.OPENAI_API_SERVER)


def start(config: Any) -> Any:
    """Returns the worker, once it has its model and its KV cache."""
    if not config.model_config.is_moe:  # as vLLM does when it starts an engine's process
        config.parallel_config.reconfigure_for_independent_dp_rank()
    config.cache_config.enable_extensible_kv_cache = False  # it maps the card's memory through the driver
    # Sleep mode's memory pool needs the driver too.
    Worker._maybe_get_memory_pool_context = lambda self, tag: contextlib.nullcontext()
    if sharing := getattr(config, "model_share_config", None):
        sharing.export = False  # it would listen for other servers
    type(config).is_mm_encoder_only = False  # that runner needs the vision tower
    scheduler.MultiModalBudget = noop  # it would need the processor's files
    wrapt.wrap_function_wrapper(Worker, "init_device", _load_no_weights)
    _without_kernel_checks()
    for module in _REPACKERS:
        wrapt.register_post_import_hook(_repack_once, module)
    tensors.install()
    return EngineCore(config, _WithoutRuns, False).model_executor.driver_worker.worker


def _load_no_weights(init_device: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    """Registers our loader as late as `init_device`, so that no plugin or worker extension can replace it."""
    config = worker.vllm_config
    draft_load = getattr(config.speculative_config, "draft_load_config", None)
    for load in filter(None, (config.load_config, draft_load)):
        register_model_loader(load.load_format)(_NoWeights)
    return init_device(*args, **kwargs)


def _repack_once(module: Any) -> None:
    for name in vars(module).keys() & _REPACKERS[module.__name__]:
        setattr(module, name, tensors.once_for_each_shape(getattr(module, name)))


def _without_kernel_checks() -> None:
    """No kernel runs, so each counts as right. The draft head has a check of its own, on a copy of the weights."""
    checks.once = noop
    contest.race, contest.why_not_ours = noop, _note_race  # type: ignore[assignment]

    @wrapt.when_imported("radiance_hooks.hooks.draft_head.load_check")
    def skip(module: Any) -> None:
        module.check_kernels = module.DraftHead.refresh = module.DraftHead.warm_up = noop


def _note_race(hook: str, *details: object) -> None:
    """Only the real card can tell who wins."""
    if contest.is_timed_by_default():
        raced.add(hook)
