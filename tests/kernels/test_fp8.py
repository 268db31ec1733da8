"""What `fp8_gemm` has beyond the tests of every format."""

import pytest
import torch

from radiance_kernels import fp8_gemm, reference
from radiance_kernels.producers.quantise import quantise_reference


def quantised(rows, depth, device):
    x = torch.randn(rows, depth, device=device, generator=torch.Generator(device).manual_seed(rows))
    return quantise_reference(x * (1 + torch.arange(rows, device=device) % 7)[:, None] / 16, None)


def assert_close(actual, *inputs):
    """The result's own rounding is 0.002. Tokens and rows are also judged singly, so that none can hide."""
    expected = reference.fp8_gemm(*inputs, dtype=torch.float64)
    error = actual.double() - expected
    assert error.norm() <= 0.0025 * expected.norm()
    for axis in 0, 1:
        if expected.shape[axis] >= 16:
            assert (error.norm(dim=axis) <= 0.005 * expected.norm(dim=axis)).all()


@pytest.mark.parametrize(("rows", "depth"), [(200, 16), (72, 400), (1000, 1296)])
def test_depths_that_are_no_multiple_of_a_block(device, rows, depth):
    weights = quantised(rows, depth, device)
    for tokens in 1, 9, 33:
        inputs = *quantised(tokens, depth, device), *weights
        assert_close(fp8_gemm(*inputs), *inputs)


def test_single_scales(device):
    (q, scale), (weight, weight_scale) = quantised(5, 528, device), quantised(328, 528, device)
    inputs = q, scale[2, 0], weight, weight_scale[3], torch.linspace(-2, 3, 328, device=device).half()
    assert_close(fp8_gemm(*inputs, dtype=torch.float16), *inputs)


def test_bad_arguments_are_named():
    good = [*quantised(2, 64, "cpu"), *quantised(32, 64, "cpu"), None]
    for at, wrong, message in [
        (0, good[0].float(), "q must be a float8_e4m3fn matrix"),
        (0, good[0][:, :32], r"q must be \[M, 64\]"),
        (3, good[3][:5], "the scale of weight must be 1 or 32"),
        (2, good[2][:, :32], "weight must be a contiguous"),
        (4, good[3], "bias must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fp8_gemm(*good[:at], wrong, *good[at + 1 :])
