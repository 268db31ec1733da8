"""The check of routed experts at load. It runs for the first layer of each shape, while stock can still take it."""

from radiance_hooks.toolkit import checks, numerics
from radiance_kernels import reference
from radiance_kernels.moe import ChosenExperts

_LIMIT = 0.02  # of a result's usual size. Rounding to bfloat16 takes a tenth of it.


def verify_experts(name: str, kernels: ChosenExperts) -> None:
    """Each size of group against float64. Raises `KernelError`."""
    experts, top_k = kernels.experts, kernels.top_k
    (count, hidden, _), device, dtype = experts.shape, experts.tensors[0].device, kernels.dtype

    def check() -> None:
        draw = numerics.normal(device)
        few = numerics.spread(count, min(count, top_k + 2)).to(device)  # keeps the twin quick
        for tokens in min(3, kernels.token_buckets[1] - 1), *kernels.token_buckets[1:]:
            weights, chosen = draw(tokens, len(few)).softmax(1).topk(top_k)
            inputs = draw(tokens, hidden).to(dtype), few[chosen], weights
            expected = reference.chosen_experts(experts, *inputs)
            actual = kernels(inputs[0], inputs[1] + (kernels.first or 0), inputs[2])
            if expected.to(dtype).isfinite().all():
                numerics.compare(actual, expected, _LIMIT, usual=numerics.negligible(dtype))

    variant = tuple(part.shape for part in experts.tensors), top_k, dtype
    checks.once(f"the GEMM of {name} experts", variant, check)
