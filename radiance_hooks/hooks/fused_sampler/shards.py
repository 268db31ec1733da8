"""Under tensor parallelism, a step whose logits nothing else reads leaves each rank its own part of them."""

from collections.abc import Callable
from typing import Any

from radiance_hooks import binding
from radiance_hooks.binding import names
from radiance_hooks.hooks.fused_sampler import HOOK
from radiance_hooks.toolkit.heads import Head
from radiance_kernels import sampling


class Shards:
    def __init__(self, runner: Any, head: Head) -> None:
        self._runner, self._head, held = runner, head, head.matrix.shard_indices
        group, ids = names.get_tp_group(), (held.org_vocab_start_index, held.org_vocab_end_index)
        self.shard = sampling.Shard(
            sampling.Ids(*ids, runner.vocab_size), lambda own: group.all_gather(own, 0)
        )

    def sample(self, work: Callable[[], Any], routes: Any, batch: Any, grammar: Any) -> Any:
        """Every rank has the same requests and the same code, and so takes the same route."""
        slots, rows = batch.idx_mapping_np, batch.num_reqs + batch.num_draft_tokens
        if grammar is not None or not routes.suits_shards(slots, rows) or not self._head.is_plain():
            return work()
        vars(self._head.processor)["_gather_logits"], routes.shard = lambda logits: logits, self.shard
        try:
            return work()
        finally:
            del vars(self._head.processor)["_gather_logits"]
            routes.shard = None


def shards_of(runner: Any) -> Shards | None:
    config = runner.vllm_config
    if config.parallel_config.tensor_parallel_size == 1 or binding.why_unfit(HOOK, "plain_heads"):
        return None
    head = Head(runner.model)
    others_read_them = (
        runner.batch_sharder or runner.masked_token_ids is not None or runner.sampler.compute_nans
    )
    if others_read_them or config.lora_config or head.matrix is None or head.processor is None:
        return None
    is_even = (
        head.matrix.tp_size > 1 and not head.matrix.num_added_embeddings and head.processor.use_all_gather
    )
    is_held = (
        head.matrix.shard_indices.num_org_elements > 0 and head.matrix.org_vocab_size == runner.vocab_size
    )
    return Shards(runner, head) if is_even and is_held else None
