"""The FP8 GEMM for a few tokens: against float64, and through the compiler."""

import json

import pytest
import torch

from radiance_kernels import fp8_gemm, reference
from radiance_kernels.gemm import fp8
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


LARGE = [(16480, 5120), (5120, 17408), (96, 5120), (1000, 1296), (2048, 6144)]


@pytest.mark.parametrize(
    ("rows", "depth"),
    [(200, 16), (72, 400), *(pytest.param(*shape, marks=pytest.mark.gpu) for shape in LARGE)],
)
def test_every_token_count_and_partial_tiles(device, rows, depth):
    weights = quantised(rows, depth, device)
    for tokens in (*fp8.TOKEN_BUCKETS, 4, 8, 16, 32, fp8.MOST_TOKENS):
        inputs = *quantised(tokens, depth, device), *weights
        assert_close(fp8_gemm(*inputs), *inputs)


def test_bias_single_scales_slices_nan_and_no_tokens(device):
    (q, scale), (weight, weight_scale) = quantised(5, 528, device), quantised(328, 528, device)
    inputs = q, scale[2, 0], weight, weight_scale[3], torch.linspace(-2, 3, 328, device=device).half()
    assert_close(fp8_gemm(*inputs, dtype=torch.float16), *inputs)
    expected = fp8_gemm(q, scale, weight, weight_scale)
    wider = torch.full((5, 600), float("nan"), device=device).to(q.dtype)
    assert torch.equal(fp8_gemm(wider[:, 7:535].copy_(q), scale, weight, weight_scale), expected)
    q.view(torch.uint8)[0] = 0x7F
    actual = fp8_gemm(q, scale, weight, weight_scale)
    assert actual[0].isnan().all() and torch.equal(actual[1:], expected[1:])
    assert fp8_gemm(q[:0], scale[:0], weight, weight_scale).shape == (0, 328)


def test_bad_arguments_are_named():
    good = [*quantised(2, 64, "cpu"), *quantised(32, 64, "cpu"), None]
    for at, wrong, message in [
        (0, good[0].float(), "q must be a float8_e4m3fn matrix"),
        (0, good[0][:, :32], r"q must be \[at most"),
        (3, good[3][:5], "the scale of weight must be 1 or 32"),
        (2, good[2][:, :32], "weight must be a contiguous"),
        (4, good[3], "bias must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fp8_gemm(*good[:at], wrong, *good[at + 1 :])


@pytest.mark.cross_compile
def test_the_buckets_compile_all_that_any_token_count_needs(run_script):
    assert run_script(__file__) == [len(fp8.TOKEN_BUCKETS)] * 2


if __name__ == "__main__":
    from cross_compile import compile_instead_of_launching

    binaries, counts = compile_instead_of_launching("sm_90"), []
    gemm = fp8.Fp8Gemm(*quantised(96, 512, "cpu"))
    gemm.use_pipeline(gemm.PLANS.rows_for(34816, 5120))
    assert gemm.token_buckets == fp8.TOKEN_BUCKETS
    for every in fp8.TOKEN_BUCKETS, range(1, fp8.MOST_TOKENS + 1):
        for tokens in every:
            gemm(*quantised(tokens, 512, "cpu"))
        counts.append(len(set(binaries)))
    print(json.dumps(counts))
