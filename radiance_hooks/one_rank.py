"""One worker of a parallel server, with no others beside it. `check` and `bench --rank-of` use it."""

import os
import sys
from typing import Any
from unittest import mock

import torch
import wrapt
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.gpu_worker import Worker

from radiance_hooks import noop

FLASHINFER_ALL_REDUCE = "vllm.distributed.device_communicators.flashinfer_all_reduce"


class OneRank(UniProcExecutor):
    """Runs the first worker of the last pipeline stage, which has the drafter. It answers for all workers."""

    def _init_executor(self) -> None:
        _without_other_ranks(self.vllm_config.parallel_config)
        super()._init_executor()

    def _distributed_args(self) -> tuple[str, int, int]:
        parallel = self.vllm_config.parallel_config
        return (
            "file:///unused",
            parallel.world_size - parallel.world_size // parallel.pipeline_parallel_size,
            0,
        )

    def collective_rpc(self, *args: Any, **kwargs: Any) -> Any:
        answers = super().collective_rpc(*args, **kwargs)
        return (
            answers if kwargs.get("single_value") else answers * self.vllm_config.parallel_config.world_size
        )


def _without_other_ranks(parallel: Any) -> None:
    """Process groups have their real sizes, so that layers are sharded as in the server, and open no socket."""
    world, group = torch.distributed.init_process_group, torch.distributed.new_group

    def init_process_group(*args: Any, world_size: int, rank: int, **kwargs: Any) -> None:
        world("fake", store=FakeStore(), world_size=world_size, rank=rank)

    def init_coordinator(self: Any, *args: Any, **kwargs: Any) -> None:
        is_needed = kwargs.get("group_name") == "ep"  # it tells MoE layers how ranks exchange tokens
        coordinator(self, *args, **kwargs if is_needed else kwargs | {"use_device_communicator": False})

    def init_device(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        """Elastic groups would wait for their peers. Hooks still see the setting."""
        with mock.patch.object(parallel, "enable_elastic_ep", False):
            return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(Worker, "init_device", init_device)
    # The other ways to exchange tokens set up buffers on every card. No hook takes experts that use them.
    parallel.all2all_backend, parallel.enable_fault_tolerance = "allgather_reducescatter", False
    parallel.eplb_config.communicator = "torch_gloo"
    os.environ.update(
        VLLM_DISABLE_PYNCCL="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0"
    )
    parallel.disable_custom_all_reduce = True
    wrapt.register_post_import_hook(without_workspaces, FLASHINFER_ALL_REDUCE)
    coordinator = parallel_state.GroupCoordinator.__init__
    torch.distributed.init_process_group = init_process_group  # type: ignore[assignment]
    torch.distributed.new_group = lambda ranks, *args, **kwargs: group(ranks, backend="fake")
    parallel_state.GroupCoordinator.__init__ = init_coordinator
    parallel_state.GroupCoordinator.all_reduce = lambda self, tensor: tensor
    parallel_state.GroupCoordinator.all_gather = lambda self, tensor, dim=-1: torch.cat(
        [tensor] * self.world_size, dim
    )
    parallel_state.in_the_same_node_as = lambda ranks, source_rank=0: [True] * ranks.size()
    MessageQueue.create_from_process_group = noop


def without_workspaces(module: Any) -> None:
    """Without them, vLLM runs the plain all-reduce in place of FlashInfer's, which would wait for other ranks."""
    for name in vars(module).keys() & {"get_fi_ar_workspace", "get_fi_ar_quant_workspace"}:
        stock = getattr(module, name)
        for user in (
            each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get(name) is stock
        ):
            setattr(user, name, noop)
