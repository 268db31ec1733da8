"""The block-FP8 GEMM, and the narrow 16-bit one beside it: against float64, and through the compiler for each card."""

import json

import pytest
import torch

from radiance_kernels import add_rms_quant, block_fp8_gemm, reference
from radiance_kernels.formats import block_fp8
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.narrow import narrow_gemm_beside
from radiance_kernels.gemm.plans import Plan, Row
from radiance_kernels.producers.quantise import quantise_reference


def normal(device, *shape):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(sum(shape)))


def weights(rows, depth, device):
    scales = normal(device, -(-rows // 128), depth // 128).exp() / depth
    return (64 * normal(device, rows, depth)).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def activations(tokens, depth, device):
    sizes = normal(device, tokens, depth // 128).exp().repeat_interleave(128, 1)
    return quantise_reference(normal(device, tokens, depth) * sizes / 8, 128)


def assert_close(actual, expected):
    """The result's own rounding is 0.002. Tokens and rows are also judged singly, so that none can hide."""
    error = actual.double() - expected
    assert error.norm() <= 0.0025 * expected.norm()
    for axis in 0, 1:
        if expected.shape[axis] >= 16:
            assert (error.norm(dim=axis) <= 0.005 * expected.norm(dim=axis)).all()


def exact(*inputs):
    return reference.block_fp8_gemm(*inputs, dtype=torch.float64)


def test_the_twin_scales_each_block_and_each_group():
    q, weight = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((1, 256), (130, 256)))
    result = exact(q, torch.tensor([[1.0, 10.0]]), weight, torch.tensor([[2.0, 3.0], [5.0, 7.0]]))
    assert result[0].tolist() == [128 * 32] * 128 + [128 * 75] * 2


def test_bias_any_strides_nan_and_no_tokens(device):
    (q, scale), matrix = activations(5, 384, device), weights(320, 384, device)
    bias = torch.linspace(-2, 3, 320, device=device).half()
    assert_close(block_fp8_gemm(q, scale, *matrix, bias, dtype=torch.float16), exact(q, scale, *matrix, bias))
    expected = block_fp8_gemm(q, scale, *matrix)
    padded = torch.full((3, 8), float("nan"), device=device).T[:5]  # as DeepGEMM's quantiser aligns them
    for layout in scale.contiguous(), padded.copy_(scale):
        assert torch.equal(block_fp8_gemm(q, layout, *matrix), expected)
    scale[0, 1] = float("nan")
    actual = block_fp8_gemm(q, scale, *matrix)
    assert actual[0].isnan().all() and torch.equal(actual[1:], expected[1:])
    assert block_fp8_gemm(q[:0], scale[:0], *matrix).shape == (0, 320)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", [Plan(8, 1, 256, 2), Plan(16, 2, 256, 4, parts=3), Plan(64, 1, 256, 6, parts=5)]
)
def test_plans_that_the_table_may_choose(device, plan):
    matrix, bias = weights(1088, 4224, device), normal(device, 1088).bfloat16()
    gemm = BoundGemm(block_fp8.BlockFp8(*matrix))
    gemm.use((Row(64, plan, False, 0, 0),))
    inputs = activations(21, 4224, device)
    assert_close(gemm(*inputs, bias), exact(*inputs, *matrix, bias))


def test_bad_arguments_are_named():
    good = [*activations(2, 256, "cpu"), *weights(192, 256, "cpu"), None]
    for at, wrong, message in [
        (0, good[0].float(), "q must be a float8_e4m3fn matrix"),
        (0, good[0][:, :128], r"q must be \[M, 256\]"),
        (1, good[1][:, :1], r"the scale of q must be float32 \[2, 2\]"),
        (2, good[2][:, :144].contiguous(), "K a multiple of 128"),
        (3, good[3][:1], r"the scale of weight must be float32 \[2, 2\]"),
        (3, good[3].T, "a last stride of 1"),
        (4, good[3], "bias must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            block_fp8_gemm(*good[:at], wrong, *good[at + 1 :])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "rows", "depth"), [(1, 20, 640), (7, 9, 2560), (19, 8, 272), (40, 17, 100), (0, 8, 16)]
)
def test_the_narrow_gemm(device, dtype, tokens, rows, depth):
    wider = torch.full((tokens, depth + 16), float("nan"), device=device, dtype=dtype)
    x, weight = wider[:, :depth].copy_(normal(device, tokens, depth)), normal(device, rows, depth).to(dtype)
    wide, narrow = narrow_gemm_beside(lambda: "the wide result", x, weight)
    assert wide == "the wide result"
    assert_close(narrow, x.double() @ weight.double().T)
    with pytest.raises(ValueError, match="weight must be a contiguous"):
        narrow_gemm_beside(lambda: None, x, weight.float())


@pytest.mark.gpu
def test_a_chain_of_early_launches_gives_the_results_of_separate_ones(device):
    """Every replay has new inputs, so a kernel that started too early would read the last replay's."""
    gemm = BoundGemm(block_fp8.BlockFp8(*weights(5120, 5120, device)))
    x, ba = torch.empty(8, 5120, device=device).bfloat16(), normal(device, 96, 5120).bfloat16()
    gain = normal(device, 5120).bfloat16() / 10

    def chain(pause):
        hidden, results = x, []
        for _ in range(6):
            q, scale, _, y = add_rms_quant(hidden, x, gain, 1e-6, group_size=128, keep=True)
            pause()
            hidden, narrow = narrow_gemm_beside(lambda: (gemm(q, scale), pause())[0], y, ba)  # noqa: B023
            pause()
            results += [hidden, narrow.clone() if len(results) == 4 else narrow]
        return results

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(lambda: None)
    for _ in range(50):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, chain(torch.cuda.synchronize)))


@pytest.mark.cross_compile
def test_each_path_compiles_for_its_cards(run_script):
    portable = ["dense_dot", "_narrow_gemm"]
    hopper = [*portable, "wgmma_pipeline", "_sum_parts"]
    assert run_script(__file__) == {"sm_120": portable, "gfx1201": portable, "sm_90": hopper}


if __name__ == "__main__":
    from cross_compile import compile_instead_of_launching

    from radiance_kernels.gemm import hopper  # noqa: F401

    names, inputs = {}, activations(2, 512, "cpu")
    for target in "sm_120", "gfx1201", "sm_90":
        binaries = compile_instead_of_launching(target)
        gemm, x = BoundGemm(block_fp8.BlockFp8(*weights(128, 512, "cpu"))), torch.zeros(2, 512).bfloat16()
        narrow_gemm_beside(lambda: gemm(*inputs), x, x)  # noqa: B023
        if target == "sm_90":
            gemm.matrix.has_pipeline = lambda: True
            gemm.use((Row(8, Plan(8, 1, 256, 4, parts=2), False, 0, 0),))
            gemm(*inputs)
        names[target] = [binary.name for binary in binaries if binary.kernel]
    print(json.dumps(names))
