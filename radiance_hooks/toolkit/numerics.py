"""Inputs for a kernel's check, and the comparison of its results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def exact_in_fp8(tokens: int, width: int, device: torch.device) -> Tensor:
    """Powers of two, which no dynamic quantiser rounds. So two right kernels agree, however each quantises."""
    draw = normal(device)
    return draw(tokens, width).sign() * draw(tokens, width).round().clamp(-1, 1).exp2()


def dequantised(q: Tensor, scale: Tensor | None) -> Tensor:
    """`scale` has a column for each group of a row, or is one number."""
    if scale is None:
        return q
    scale = torch.atleast_2d(scale)
    return (q.float().unflatten(1, (scale.shape[1], -1)) * scale[:, :, None]).flatten(1)


def negligible(dtype: torch.dtype) -> float:
    """Smaller results have lost their precision, or a card has flushed them to zero."""
    return max(20 * torch.finfo(dtype).tiny, 1e-35)


def normal(device: torch.device | str) -> Callable[..., Tensor]:
    """Draws float32 test inputs from a generator of its own, so that the server's seed is left alone."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float32, device=device, generator=generator)


def tiles(size: int, tile: int) -> list[range]:
    """The first, middle and last tile of an axis."""
    count = -(-size // tile)
    return [range(at * tile, min(size, (at + 1) * tile)) for at in sorted({0, count // 2, count - 1})]


def sample(size: int, tile: int) -> list[int]:
    return [index for each in tiles(size, tile) for index in each]


def spread(size: int, count: int) -> Tensor:
    """Indices from the first to the last of an axis. While a model loads, torch's default type has too few bits."""
    return torch.linspace(0, size - 1, count, dtype=torch.float32).long()


def compare(
    actual: Tensor, expected: Tensor, limit: float, *, usual: float = 0.0, axes: Sequence[int] = (1,)
) -> None:
    """Judge each row of a matrix by itself, and with `axes` (0, 1) each column too. NaN never passes.

    `limit` is a share of a row's root mean square, or of `usual` where that is larger.
    """
    actual, expected = actual.cpu().double(), expected.cpu().double()
    if actual.shape != expected.shape:
        raise ArithmeticError(f"the result has the shape {list(actual.shape)}, not {list(expected.shape)}")
    for axis in axes:
        error, size = (part.square().mean(axis).sqrt() for part in (actual - expected, expected))
        if not (error <= limit * size.clamp(min=usual)).all():
            worst = float((error / size.clamp(min=max(usual, 1e-30))).max())
            raise ArithmeticError(f"the result is wrong, by {worst:.1%} where {limit:.1%} is allowed")
