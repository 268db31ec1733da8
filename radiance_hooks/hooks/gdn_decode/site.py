"""From vLLM's description of a step to our kernels' arguments."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from radiance_hooks import fired
from radiance_hooks.binding import names
from radiance_hooks.hooks.gdn_decode import HOOK
from radiance_hooks.toolkit.gdn import drafted_cursors, parameters_and_cache, plain_cursors, rings_of
from radiance_kernels import gdn as kernels

# The limit without ReplaySSM. Larger batches are memory-bound, and there vLLM's kernels are 1% faster.
MOST_PLAIN_REQUESTS = 64


@dataclass(frozen=True)
class Decoder:
    """It runs only the kinds of step that vLLM warms up, so nothing compiles later."""

    drafts: bool
    early: bool = True  # vLLM writes the cache and the step's indices before the forward pass begins
    usual_tokens: int = 0  # of a request, in a server whose steps are only now and then wider

    def run(self, gdn: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> bool:
        """Runs the step on our kernels. Returns False if it is left to vLLM."""
        layers = names.get_forward_context().attn_metadata
        step = layers.get(gdn.prefix) if isinstance(layers, dict) else None
        if step is None or step.num_prefills or (requests := self._requests(gdn, step)) is None:
            return False
        fired(HOOK, site=("drafts" if self.drafts else "plain") + "_replayssm" * gdn.use_replayssm)
        out, qkv, b, a = (tensor[: step.num_actual_tokens] for tensor in (core_attn_out, mixed_qkv, b, a))
        parameters, cache = parameters_and_cache(gdn)
        if not gdn.use_replayssm:
            kernels.gdn_decode(out, qkv, b, a, parameters, cache, requests, early=self.early)
            return True
        slots = requests.slots[:, 0]
        cursors = drafted_cursors(gdn) if self.drafts else plain_cursors(gdn, step, slots)
        if self.usual_tokens and step.uniform_spec_sequence_length == self.usual_tokens:
            cursors = drafted_cursors(gdn)._replace(tokens=self.usual_tokens, earlier_tokens=gdn.num_spec + 1)
        early = self.early and (self.drafts or not gdn._plans_replayssm_decode)
        replayed = kernels.Replayed(slots, cursors, requests.starts, requests.accepted)
        kernels.gdn_replay(out, qkv, b, a, parameters, cache, rings_of(gdn), replayed, early=early)
        return True

    def _requests(self, gdn: Any, step: Any) -> kernels.Requests | None:
        if self.drafts and step.num_spec_decodes and not step.num_decodes:
            count = step.num_spec_decodes
            slots, starts = step.spec_state_indices_tensor[:count], step.spec_query_start_loc[: count + 1]
            return kernels.Requests(slots, starts, step.num_accepted_tokens[:count])
        if (
            not self.drafts
            and step.num_decodes
            and (gdn.use_replayssm or step.num_decodes <= MOST_PLAIN_REQUESTS)
        ):
            return kernels.Requests(step.non_spec_state_indices_tensor[: step.num_actual_tokens, None])
        return None
