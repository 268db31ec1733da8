"""Experts for any number of tokens, after another router has chosen them."""

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma
from radiance_kernels.moe import plans
from radiance_kernels.moe.plans import AnyExperts
from radiance_kernels.moe.seating import Seated
from radiance_kernels.moe.weights import MOST_EXPERTS, Routing
from radiance_kernels.producers.quantise import GROUP_SIZE


class ChosenExperts:
    """A call gives the weighted sum of each token's experts. A padding row has the ids -1, and gets zeros.

    Under expert parallelism these are the experts from `first` on, and any other adds nothing. FP8 experts need the
    `dtype` of the activations.
    """

    def __init__(
        self, experts: AnyExperts, top_k: int, first: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if flaw := experts.flaw():
            raise ValueError(f"the experts cannot be read: {flaw}")
        count, on_hopper = experts.shape[0], plans.has_pipeline(experts)
        if top_k < 1 or (first or 0) + count > MOST_EXPERTS or (first is None and top_k > count):
            raise ValueError(f"top_k is {top_k} of {count} experts, and there may be {MOST_EXPERTS} at most")
        if (activations := experts.activations or dtype) is None:
            raise TypeError("FP8 experts need the dtype of the activations")
        self.experts, self.top_k, self.first, self.dtype = experts, top_k, first, activations
        routing = Routing(count, top_k, top_k).on_rank(first, count)
        self._launches = {
            most: Seated(routing, plans.gemms(experts, None, top_k, plan, activations, on_hopper), most)
            for most, plan in plans.choices(experts, top_k, on_hopper).items()
            if plans.can_weigh(experts, plan, on_hopper)
        }
        self.token_buckets = 1, *(int(most) + 1 for most in list(self._launches)[:-1])

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, scale: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`ids` and `weights` are [tokens, top_k]. With a `scale` for each token or each 128 values, `x` is FP8."""
        tokens, hidden = len(x), self.experts.shape[1]
        found, routes = (x.shape, x.dtype, x.device, ids.shape, weights.shape), (tokens, self.top_k)
        dtype = self.dtype if scale is None else torch.float8_e4m3fn
        if found != ((tokens, hidden), dtype, self.experts.tensors[0].device, routes, routes):
            wanted = f"{dtype} [tokens, {hidden}] beside the experts"
            raise ValueError(f"x must be {wanted}, and ids and weights [tokens, {self.top_k}]")
        out = x.new_empty(x.shape, dtype=self.dtype) if out is None else out
        if tokens:
            launch = next(launch for most, launch in self._launches.items() if tokens <= most)
            scale = None if scale is None else scale.expand(tokens, -(-hidden // GROUP_SIZE))
            with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
                launch(out, for_tma(ids.int()), for_tma(weights.float()), for_tma(x), scale=scale)
        return out
