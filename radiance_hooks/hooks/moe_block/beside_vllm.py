"""The check of every block against vLLM's own modules. It knows nothing of what else those may do."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from radiance_hooks import KernelError, LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.hooks.moe_block.site import Block, shared_mlp
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels.moe import Experts, Router

_TOKENS, _CANDIDATES, _LOUDER = 8, 64, 512
# Rounding the activation between the two GEMMs to FP8 costs each side about 3%, in no particular direction.
_FP8_LIMIT, _PLAIN_LIMIT, _SLOPE_LIMIT = 0.1, 0.03, 0.035


def why_shared_differs(runner: Any, router: Router, shared: Experts, context: LoadContext) -> str | None:
    """Why the shared expert is more than its weights say. It may be a small part of the sum, so it is tried alone."""
    mlp = shared_mlp(runner)

    def check() -> None:
        assert router.shared_gate is not None
        x, (gate, up, down) = _tokens(router), shared.dense(0)
        with checks.tentatively(mlp), compat.forward_context(context.vllm_config):
            expected = mlp(x.clone())
            if expected.abs().amax() < 10 * numerics.negligible(x.dtype):  # as with dummy weights in float16
                x *= _LOUDER
                expected = mlp(x.clone())
        wide = x.double()
        actual = (
            (silu(wide @ gate.T) * (wide @ up.T)) @ down.T * (wide @ router.shared_gate.double().T).sigmoid()
        )
        with checks.beside(type(mlp).__name__):
            compare(actual, expected, shared.activations is None)

    try:
        checks.each("the shared expert", check)
    except KernelError as error:
        return str(error)
    return None


def check_runner(runner: Any, site: Block, context: LoadContext) -> None:
    """Raises `KernelError`. Both results are this rank's part of the sum."""

    def result(x: Tensor, inside: Any) -> Tensor:
        with checks.tentatively(runner, runner.moe_config), compat.forward_context(context.vllm_config):
            runner.moe_config.skip_final_all_reduce = True
            runner._forward_entry = inside  # vLLM's op would look the layer up by its place in a forward pass
            return runner(hidden_states=x, router_logits=x)

    def check() -> None:
        x = _tokens(site.kernels().router)
        expected = result(x.clone(), lambda *given: runner._forward_impl(*given[:4]))
        actual = result(x.clone(), lambda x, *_: site.run(x))
        with checks.beside(type(runner).__name__):
            compare(actual, expected, site.kernels().routed.activations is None)

    checks.each("the MoE block", check)


def _tokens(router: Router) -> Tensor:
    """A token of zeros, which shows any bias, and tokens whose experts no rounding of a logit can change."""
    weight, top_k = router.weight, router.top_k
    x = numerics.exact_in_fp8(_CANDIDATES, weight.shape[1], weight.device)
    logits = (x @ weight.float().T).sort(descending=True).values
    margins = logits[:, top_k - 1] - logits[:, min(top_k, len(weight) - 1)]
    return torch.cat([torch.zeros_like(x[:1]), x[margins.topk(_TOKENS - 1).indices]]).to(weight.dtype)


def compare(actual: Tensor, expected: Tensor, in_fp8: bool) -> None:
    if not expected.isfinite().all():  # the weights themselves are at fault
        return
    floor, limit = numerics.negligible(expected.dtype), _FP8_LIMIT if in_fp8 else _PLAIN_LIMIT
    numerics.compare(actual[:1], expected[:1], limit, usual=floor)
    size = expected[1:].double().square().mean(1, keepdim=True).sqrt().clamp(min=floor)
    ours, theirs = ((part[1:].double() / size).view(1, -1) for part in (actual, expected))
    numerics.compare(ours, theirs, limit, usual=1)
    # Noise cancels in this product and a factor does not, so a factor shows even where it is smaller than the noise.
    along = (ours * theirs).mean(1, keepdim=True)
    numerics.compare(along, theirs.square().mean(1, keepdim=True), _SLOPE_LIMIT, usual=1)
