"""When a graph may hold the output head and the sampler. A replay runs none of their Python."""

from collections.abc import Callable
from typing import Any

import torch

from radiance_hooks import binding
from radiance_hooks.hooks.lean_step import HOOK
from radiance_hooks.hooks.lean_step.graphs import Replay
from radiance_hooks.toolkit.addresses import addresses_of
from radiance_hooks.toolkit.heads import Head

# The graph keeps its rows of logits in memory of its own, and larger steps seldom wait for the CPU.
_MOST_ROWS = 32


def can_hold_head(runner: Any) -> bool:
    config = runner.vllm_config
    is_alone = config.parallel_config.tensor_parallel_size == 1 and config.lora_config is None
    return is_alone and not binding.why_unfit(HOOK, "plain_heads")


class HeadGraph:
    def __init__(self, runner: Any, stream: torch.cuda.Stream | None) -> None:
        self._runner, self._replay = runner, Replay[Any]("sampling_graph", stream)
        self.has_replayed = False  # in the latest call of `sample`
        self._head = Head(runner.model)

    def forget(self) -> None:
        self._replay.forget()

    def sample(self, work: Callable[[], Any], hidden_states: torch.Tensor, batch: Any) -> Any:
        """Uses a graph only with `fused_sampler`, which can tell when sampling needs no data from the host."""
        runner, self.has_replayed = self._runner, False
        routes = getattr(runner.sampler, "radiance_routes", None)
        if (
            routes is None
            or batch.num_reqs + batch.num_draft_tokens > _MOST_ROWS
            or not routes.suits_a_graph(batch.idx_mapping_np, batch.num_draft_tokens > 0)
            or not self._head.is_plain()
        ):
            return work()
        places = hidden_states.data_ptr(), *addresses_of(*self._head.ends)
        runner.main_stream.wait_stream(runner.output_copy_stream)  # it may still be reading the last tokens
        result = self._replay(work, places)
        self.has_replayed = self._replay.is_captured
        return result
