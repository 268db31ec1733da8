"""4-bit experts for any number of tokens, after another router has chosen them."""

import torch
from torch import Tensor

from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.launch import for_tma
from radiance_kernels.moe import plans
from radiance_kernels.moe.four_bit import FourBitExperts
from radiance_kernels.moe.seating import Seated
from radiance_kernels.moe.weights import MOST_EXPERTS, Routing


class ChosenExperts:
    """A call gives the weighted sum of each token's experts. A padding row has the ids -1, and gets zeros."""

    def __init__(self, experts: FourBitExperts, top_k: int) -> None:
        if flaw := experts.flaw():
            raise ValueError(f"the experts cannot be read: {flaw}")
        count, on_hopper = experts.shape[0], plans.has_pipeline(experts)
        if not 0 < top_k <= count <= MOST_EXPERTS:
            raise ValueError(f"top_k is {top_k} of {count} experts, and there may be {MOST_EXPERTS} at most")
        self.experts, self.top_k, routing = experts, top_k, Routing(count, top_k, top_k)
        self._launches = {
            most: Seated(
                routing, plans.gemms(experts, None, top_k, plan, experts.activations, on_hopper), most
            )
            for most, plan in plans.choices(experts, top_k, on_hopper).items()
        }
        self.token_buckets = 1, *(int(most) + 1 for most in list(self._launches)[:-1])

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """`ids` and `weights` are [tokens, top_k]."""
        (tokens, hidden), experts = check_activation("x", x), self.experts
        found = hidden, x.dtype, x.device, ids.shape, weights.shape
        routes = tokens, self.top_k
        if found != (experts.shape[1], experts.activations, experts.down.codes.device, routes, routes):
            wanted = f"{experts.activations} [tokens, {experts.shape[1]}] beside the experts"
            raise ValueError(f"x must be {wanted}, and ids and weights [tokens, {self.top_k}]")
        out = x.new_empty(x.shape)
        if tokens:
            launch = next(launch for most, launch in self._launches.items() if tokens <= most)
            with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
                launch(out, for_tma(ids.int()), for_tma(weights.float()), for_tma(x))
        return out
