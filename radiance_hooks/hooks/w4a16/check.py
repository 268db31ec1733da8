"""The check at load. It runs for the first layer of each shape, while stock can still take the layer."""

import copy
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.linears.four_bit import FourBit
from radiance_hooks.toolkit import checks
from radiance_kernels import reference
from radiance_kernels.gemm.w4a16 import W4A16Gemm, Weights, dequantise
from radiance_kernels.moe.four_bit import ChosenExperts

_LIMIT = 0.02  # of a result's usual size. Rounding to bfloat16 takes a tenth of it.
_TILE = 128
_STOCK_TOKENS = 8


def verify(linear: FourBit, weights: Weights, rows: int, context: LoadContext) -> None:
    """Compiles each variant too, since nothing can compile during a capture. Raises `KernelError`."""
    dtype, biases = context.model_config.dtype, {None, getattr(linear.layer, "bias", None)}
    most_tokens = context.vllm_config.scheduler_config.max_num_batched_tokens

    def check() -> None:
        gemm = W4A16Gemm(weights, rows, dtype)
        for bias in biases:
            _against_float64(gemm, weights, bias, most_tokens)
        _against_stock(linear, dtype)

    shapes = tuple(None if part is None else part.shape for part in weights)
    variant = type(linear.stock).__name__, linear.names, shapes, rows, dtype, len(biases)
    checks.once(f"the {linear.NAME} GEMM", variant, check)


def verify_experts(name: str, kernels: ChosenExperts) -> None:
    """Each size of group against float64. Raises `KernelError`."""
    experts, top_k = kernels.experts, kernels.top_k
    (count, hidden, _), device, dtype = experts.shape, experts.down.codes.device, experts.activations

    def check() -> None:
        draw = checks.normal(device)
        few = checks.spread(count, min(count, top_k + 2)).to(device)  # keeps the twin quick
        for tokens in min(3, kernels.token_buckets[1] - 1), *kernels.token_buckets[1:]:
            weights, chosen = draw(tokens, len(few)).softmax(1).topk(top_k)
            inputs = draw(tokens, hidden).to(dtype), few[chosen], weights
            expected = reference.chosen_experts(experts, *inputs)
            actual = kernels(*inputs)
            if expected.to(dtype).isfinite().all():
                checks.compare(actual, expected, _LIMIT, usual=20 * torch.finfo(dtype).tiny)

    variant = tuple(part.shape for part in experts.tensors), top_k, dtype
    checks.once(f"the GEMM of {name} experts", variant, check)


def _against_float64(gemm: W4A16Gemm, weights: Weights, bias: Tensor | None, most_tokens: int) -> None:
    """Shows that the kernel computes what the layout stands for."""
    rows, draw = checks.sample(gemm.rows, _TILE), checks.normal(weights.codes.device)
    dense = torch.cat([_dense(weights, tile) for tile in checks.tiles(gemm.rows, _TILE)])
    offset = dense.new_zeros(len(rows)) if bias is None else bias[rows].cpu().double()
    usual = dense.norm(dim=1) + offset.abs() + 20 * torch.finfo(gemm.dtype).tiny
    starts = gemm.token_buckets
    for start, end in zip(starts, (*starts[1:], 2 * starts[-1]), strict=True):
        if start <= most_tokens:
            x = draw(min(end - 1, most_tokens), gemm.depth).to(gemm.dtype)
            tokens = checks.sample(len(x), 16)
            actual, expected = (
                gemm(x, bias)[tokens][:, rows].cpu(),
                x[tokens].cpu().double() @ dense.T + offset,
            )
            if expected.to(gemm.dtype).isfinite().all():  # or the weights themselves are at fault
                checks.compare(actual / usual, expected / usual, _LIMIT, usual=1, axes=(0, 1))


def _dense(weights: Weights, rows: range) -> Tensor:
    tile: list[Any] = [
        part if part is None else part[rows.start : rows.start + _TILE].cpu() for part in weights
    ]
    return dequantise(Weights(*tile))[: len(rows)]


def _against_stock(linear: FourBit, dtype: torch.dtype) -> None:
    """Shows that the layout stands for what vLLM's kernel makes of the same tensors."""
    (weights, rows), stock, twin = linear.pack(None), copy.copy(linear.stock), _twin(linear.layer)
    x = checks.normal(weights.codes.device)(_STOCK_TOKENS, weights.depth).to(dtype)
    actual = W4A16Gemm(weights, rows, dtype)(x)
    stock.process_weights_after_loading(twin)
    expected = stock.apply_weights(twin, x)
    if expected.isfinite().all():
        try:
            checks.compare(actual, expected, _LIMIT, usual=20 * torch.finfo(dtype).tiny)
        except ArithmeticError as error:
            raise ArithmeticError(f"beside {type(stock).__name__}, {error}") from None


def _twin(layer: Any) -> Any:
    """A layer with parameters of its own, which vLLM's kernel may repack in place."""
    twin, clones = copy.copy(layer), {}
    vars(twin).update(
        {name: held.copy() for name, held in vars(layer).items() if isinstance(held, dict | set)}
    )
    for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
        if id(parameter) not in clones:  # one parameter may have two names
            clones[id(parameter)] = parameter.data.clone().as_subclass(type(parameter))
            vars(clones[id(parameter)]).update(vars(parameter))
        twin._parameters[name] = clones[id(parameter)]
    return twin
