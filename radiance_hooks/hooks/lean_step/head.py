"""When a graph may hold the output head and the sampler. A replay runs none of their Python."""

from collections.abc import Callable
from typing import Any

import torch

from radiance_hooks.hooks.lean_step.graphs import Replay

# Their `compute_logits` only multiplies by the head.
_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next"} | {
    f"qwen3_5{experts}{text}" for experts in ("", "_moe") for text in ("", "_text")
}
_MOST_ROWS = (
    32  # of logits, which the graph keeps in memory of its own. Larger steps seldom wait for the CPU.
)


def has_plain_head(runner: Any) -> bool:
    config = runner.vllm_config
    return (
        config.model_config.hf_text_config.model_type in _MODEL_TYPES
        and config.parallel_config.tensor_parallel_size == 1
        and config.lora_config is None
    )


class HeadGraph:
    def __init__(self, runner: Any, stream: torch.cuda.Stream | None) -> None:
        self._runner, self._replay = runner, Replay[Any]("sampling_graph", stream)
        ends = [module for module in runner.model.modules() if hasattr(module, "org_vocab_size")]
        self._modules = [runner.model, *ends]

    def forget(self) -> None:
        self._replay.forget()

    def sample(self, work: Callable[[], Any], hidden_states: torch.Tensor, batch: Any) -> Any:
        """Only `fused_sampler` can say that its step takes nothing from the host."""
        runner = self._runner
        routes = getattr(runner.sampler, "radiance_routes", None)
        if (
            routes is None
            or batch.num_reqs + batch.num_draft_tokens > _MOST_ROWS
            or not routes.suits_a_graph(batch.idx_mapping_np, batch.num_draft_tokens > 0)
            or any(map(_is_watched, self._modules))
        ):
            return work()
        weights = (
            part for module in self._modules for part in module._parameters.values() if part is not None
        )
        places = hidden_states.data_ptr(), *(part.data_ptr() for part in weights)
        runner.main_stream.wait_stream(runner.output_copy_stream)  # it may still be reading the last tokens
        return self._replay(work, places)


def _is_watched(module: Any) -> bool:
    """Whether someone has put code of their own around it, as training frameworks do."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "compute_logits" in vars(module)
