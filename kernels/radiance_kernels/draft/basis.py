"""The coordinates in which an output head is rounded. They come from the head alone, with no calibration text.

Rounding an entry of a row changes the logit by that error times the hidden state's entry. Real hidden states
hold most of their energy in a few directions, so a head rounded as it is, or only whitened, loses its best rows.

1. Whitening gives the rows the same variance in every direction. The hidden state's energy in a direction is
   then what that direction adds to the variance of the logits, however the model scales its dimensions.
2. The directions in which the rows vary most and least come first, so that they can be kept in 16 bits. The
   former can hold nearly all the variance of the logits, and hidden states have their outliers in the latter.
3. A random rotation mixes all the other directions. No entry of any hidden state then stands out, so it rounds
   well to int8, and the error of a logit is a sum of many small errors.
"""

import torch
from torch import Tensor

_DAMPING = 1e-4  # of each column's own variance: a share of the mean would drown the columns that vary least
_FLOOR = 1e-8  # of the mean variance, for a constant column
_ITERATIONS = 8  # any orthogonal basis gives right logits, so the directions need not be exact


def whitener_for(covariance: Tensor, leading: int) -> Tensor:
    """fp32 [K, K] that takes a hidden state into these coordinates. Its inverse takes the rows there.

    The first `leading` coordinates stay out of the rotation. The result depends on nothing but the arguments.
    """
    width, device = len(covariance), covariance.device
    factor = _cholesky(covariance)
    inverse = torch.linalg.solve_triangular(factor, torch.eye(width, device=device), upper=True)
    basis = torch.randn(width, width, generator=torch.Generator(device).manual_seed(0), device=device)
    most = leading - leading // 4
    basis[:, :most] = _largest_directions(factor, basis[:, :most])
    basis[:, most:leading] = _largest_directions(inverse.T, basis[:, most:leading])
    del inverse
    whitener = torch.linalg.qr(basis).Q.T @ factor
    whitener[leading:] *= width**0.5  # each result is then about as large as a logit, which suits float16
    return whitener


def _cholesky(covariance: Tensor) -> Tensor:
    """In fp64, because with fewer rows than columns the damping is close to the rounding error of fp32."""
    damped = covariance.to(torch.float64, copy=True)
    variances = damped.diagonal()
    variances += _DAMPING * variances + _FLOOR * variances.mean() + 1e-12
    return torch.linalg.cholesky_ex(damped, upper=True).L.float()


def _largest_directions(matrix: Tensor, guess: Tensor) -> Tensor:
    """The first left singular vectors of `matrix`, by subspace iteration: a full decomposition takes seconds."""
    for _ in range(_ITERATIONS if guess.numel() else 0):
        guess = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ guess).Q).Q
    return guess
