"""The distribution that a row is drawn from, in float64."""

import torch
from torch import Tensor

from radiance_kernels.sampling.pick import MOST_TOP_K
from radiance_kernels.sampling.scores import Penalties, Settings


def distribution_reference(
    logits: Tensor, slot: int, settings: Settings, penalties: Penalties, drafts: tuple[int, ...] = ()
) -> Tensor:
    """The distribution of one row, given the `drafts` that were accepted before it in the same step."""
    temperature, top_k, top_p, min_p, _ = (setting[slot].item() for setting in settings)
    repetition, frequency, presence = (penalty[slot].item() for penalty in penalties[:3])
    x, ids = logits.cpu().double().nan_to_num(-torch.inf, torch.inf, -torch.inf), torch.arange(len(logits))
    biased = int(penalties.bias_count[slot])
    x[penalties.bias_ids[slot, :biased].cpu()] += penalties.biases[slot, :biased].cpu()
    times = penalties.generated[slot].cpu() + sum(ids == draft for draft in drafts)
    is_known = (times > 0) | (penalties.in_prompt[slot].cpu()[ids // 32] >> ids % 32 & 1).bool()
    x = torch.where(is_known, torch.where(x > 0, x / repetition, x * repetition), x)
    x, order = (x - frequency * times - presence * (times > 0)).sort(descending=True, stable=True)
    if temperature == 0:
        return (ids == order[0]).double()
    weights = ((x - x[0]) / temperature).exp()
    if top_k <= MOST_TOP_K:
        weights *= (ids < top_k) & (weights >= min_p)
        weights *= weights.cumsum(0) - weights < top_p * weights.sum()
    return torch.zeros_like(x).scatter(0, order, weights / weights.sum())
