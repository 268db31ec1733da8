"""The GEMM of 16-bit weights as they are stored: against float64, and through the compiler."""

import json

import pytest
import torch

from radiance_kernels.gemm import plain

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")
LARGE = [(151_936, 2048), (5120, 25600), (1280, 5120), (1000, 1296), (512, 2048)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("rows", "depth"),
    [(200, 8), (72, 400), *(pytest.param(*shape, marks=pytest.mark.gpu) for shape in LARGE)],
)
def test_every_token_count_and_partial_tiles(device, rows, depth, dtype):
    weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, depth), rows))
    gemm = plain.PlainGemm(weight)
    for tokens in (*gemm.token_buckets, plain.MOST_TOKENS):
        x = torch.randn(tokens, depth, device=device).to(dtype)
        expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
        errors = (gemm(x, bias) - expected).norm(dim=1) / expected.norm(dim=1)
        assert (errors < torch.finfo(dtype).eps / 2).all()


def test_a_weight_that_cannot_be_read_in_place_is_named():
    weight = torch.zeros(16, 24, dtype=torch.bfloat16)
    for wrong, message in (
        (weight.float(), "no matrix of 16 bits"),
        (weight[:, :8], "do not follow each other"),
    ):
        with pytest.raises(ValueError, match=message):
            plain.PlainGemm(wrong)


@pytest.mark.cross_compile
def test_the_heads_plans_compile_and_fit(run_script):
    shared = run_script(__file__)
    assert len(shared) >= 4 and max(shared) <= 227 << 10


if __name__ == "__main__":
    from cross_compile import compile_instead_of_launching

    binaries = compile_instead_of_launching("sm_90")
    gemm = plain.PlainGemm(torch.zeros(128, 5120, dtype=torch.bfloat16))
    gemm.use_pipeline(gemm.PLANS.rows_for(248_320, 5120))
    for tokens in gemm.token_buckets:
        gemm(torch.zeros(tokens, 5120, dtype=torch.bfloat16))
    print(json.dumps([binary.metadata.shared for binary in binaries]))
