"""The check at load: a kernel is compiled and compared with its torch twin before any layer depends on it."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from radiance_hooks import KernelError

_verdicts: dict[Hashable, str | None] = {}


def once(kernel: str, variant: Hashable, check: Callable[[], object]) -> None:
    """Run `check` for the first layer that needs this variant. Any error leaves all of them to stock."""
    key = kernel, variant
    if key not in _verdicts:
        try:
            check()
            _verdicts[key] = None
        except Exception as error:
            _verdicts[key] = f"{kernel} failed its check at load: {type(error).__name__}: {error}"
    if reason := _verdicts[key]:
        raise KernelError(reason)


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
