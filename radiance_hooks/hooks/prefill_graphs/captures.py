"""Has vLLM's graph manager capture the further sizes."""

import functools
from dataclasses import dataclass
from typing import Any

from radiance_hooks import fired, skipped
from radiance_hooks.hooks.prefill_graphs import HOOK, includes_replicas, sizes
from radiance_hooks.toolkit import ranks


@dataclass
class FurtherGraphs:
    """vLLM may capture twice, first to measure the memory. Both times get the same sizes, if there is room."""

    gpu_time: sizes.GpuTime
    most: int
    chosen: list[int] | None = None

    def add_to(self, manager: Any, prepare: Any) -> list[int]:
        """Returns the sizes. They stay out of the config, where they would make FlashAttention set aside 32
        partial results for every token of a long prefill."""
        config = manager.compilation_config
        stock = config.prefill_cudagraph_capture_token_sizes
        if not ranks.all_true(sizes.has_room(manager.vllm_config), includes_replicas()):
            reason = "it adds no graphs, because the KV cache's size is fixed and leaves too little memory"
            skipped(HOOK, reason, partly=True)
            self.chosen = []
        if self.chosen is None:
            self.chosen = self._choose(manager.vllm_config, prepare, max(stock))
            # vLLM sizes these buffers by the first step that it runs, which must be that of the largest graph.
            manager.hidden_states, manager.aux_hidden_states = None, []
        config.prefill_cudagraph_capture_token_sizes = stock + self.chosen
        try:
            manager._candidates.clear()
            manager._init_candidates()
        finally:
            config.prefill_cudagraph_capture_token_sizes = stock
        return self.chosen

    def _choose(self, vllm_config: Any, prepare: Any, largest: int) -> list[int]:
        """All ranks must pad alike, although a check at load may have left one of them other kernels."""
        least = functools.partial(ranks.least, replicas=includes_replicas())
        launch_time = least(sizes.measure_launch_time(vllm_config, prepare, self.most))
        gpu_time = sizes.GpuTime(least(self.gpu_time.fixed), least(self.gpu_time.per_token))
        further = sizes.further_sizes(gpu_time, launch_time, largest, self.most)
        fired(HOOK, site="sizes", added=further, launch_ms=round(1e3 * launch_time, 1))
        return further
