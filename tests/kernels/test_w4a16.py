"""The INT4 and NVFP4 GEMM: its weights against the formats' own tools, and its results against float64."""

import json
import sys

import pytest
import torch

from radiance_kernels import reference, w4a16_gemm
from radiance_kernels.formats import w4a16
from radiance_kernels.gemm.bound import BoundGemm

BF16, FP16 = torch.bfloat16, torch.float16
both_types = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
KINDS = ["sym-32", "sym-64", "sym-128", "zeros-32", "zeros-64", "zeros-128", "nvfp4"]
LIMITS = {BF16: 0.0025, FP16: 0.0004}  # The result's own rounding is 0.0017 and 0.0002.


def random_weights(kind, rows, depth, dtype, device):
    generator = torch.Generator(device).manual_seed(rows + depth)

    def draw(*shape, high=256):
        return torch.randint(high, shape, dtype=torch.uint8, device=device, generator=generator)

    codes = draw(rows, depth // 2)
    if kind == "nvfp4":
        scales = draw(rows, depth // 16, high=0x7F).view(torch.float8_e4m3fn)
        return w4a16.pack_nvfp4(codes, scales, (1.0 + draw(rows)) / 2**19)
    if kind == "mxfp4":
        return w4a16.pack_mxfp4(codes, draw(rows, depth // 32, high=25) + 100)
    groups = depth // int(kind.partition("-")[2])
    zeros = draw(-(-rows // 8), 4 * groups).view(torch.int32) if kind.startswith("zeros") else None
    return w4a16.pack_int4(codes.view(torch.int32), ((draw(rows, groups) - 99.5) / 7777).to(dtype), zeros)


def activations(tokens, depth, dtype, device):
    x = torch.randn(tokens, depth, device=device, generator=torch.Generator(device).manual_seed(tokens))
    return (x * (1 + torch.arange(tokens, device=device) % 7)[:, None]).to(dtype)


def assert_close(actual, x, weights, bias=None):
    """For each token and for each row, so that a few wrong ones cannot hide among many."""
    expected = reference.w4a16_gemm(x.double(), weights, bias, rows=actual.shape[1])
    error, limit = actual.double() - expected, LIMITS[x.dtype]
    assert actual.dtype == x.dtype and error.norm() <= limit * expected.norm()
    for axis in 0, 1:
        if expected.shape[axis] >= 16:
            assert (error.norm(dim=axis) <= 3 * limit * expected.norm(dim=axis)).all()


def matrix(rows, depth, dtype):
    return activations(rows, depth, torch.float32, "cpu").div(50).add(0.01).to(dtype)


@both_types
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 64, 128, 256, None])
def test_int4_weights_equal_compressed_tensors(group, symmetric, dtype):
    from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    strategy = "group" if group else "channel"
    numbers = QuantizationArgs(num_bits=4, strategy=strategy, group_size=group, symmetric=symmetric)
    scheme, weight = QuantizationScheme(targets=["Linear"], weights=numbers), matrix(43, 512, dtype)
    groups = weight.unflatten(1, (-1, group or 512))
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), numbers)
    stored = Compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    packed = w4a16.pack_int4(stored["weight_packed"], stored["weight_scale"], stored.get("weight_zero_point"))
    values = w4a16.dequantise(packed)
    assert (packed.zeros is None) == symmetric
    assert torch.equal(values[:43], Compressor.decompress(stored, scheme)["weight"].double())
    assert not values[43:].any()


@pytest.mark.parametrize(("group", "has_zeros"), [(128, False), (32, False), (-1, False), (64, True)])
def test_int4_weights_equal_vllms(group, has_zeros, monkeypatch):
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import scalar_types

    monkeypatch.setattr(w4a16.packing, "_CHUNK_BYTES", 100_000)
    kind, (rows, depth) = scalar_types.uint4 if has_zeros else scalar_types.uint4b8, (2104, 384)
    expected, codes, scales, zeros = quant_utils.quantize_weights(
        matrix(rows, depth, FP16).T, kind, group, zero_points=has_zeros
    )
    zeros = quant_utils.pack_cols(zeros, 4, *zeros.shape).T if has_zeros else None
    packed = w4a16.pack_int4(quant_utils.gptq_pack(codes, 4, depth, rows).T, scales.T, zeros)
    assert torch.equal(w4a16.dequantise(packed)[:rows], expected.T.double())


def test_nvfp4_weights_equal_compressed_tensors_for_every_code_and_scale():
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8

    every = unpack_fp4_from_uint8(torch.arange(256, dtype=torch.uint8)[None], 1, 512).expand(127, -1)
    scales = torch.arange(127, dtype=torch.uint8)[:, None].expand(-1, 32).view(torch.float8_e4m3fn)
    by_row = torch.rand(127, generator=torch.Generator().manual_seed(0))
    packed = w4a16.pack_nvfp4(pack_fp4_to_uint8(every.contiguous()), scales, by_row)
    expected = every.double() * scales.double().repeat_interleave(16, 1) * by_row[:, None]
    assert torch.equal(w4a16.dequantise(packed)[:127], expected)


def test_nvfp4_scales_may_be_negative_or_nan():
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes = torch.randint(256, (64, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scales = torch.arange(256, dtype=torch.uint8).view(64, 4).view(torch.float8_e4m3fn)
    expected = unpack_fp4_from_uint8(codes, 64, 64).double() * scales.double().repeat_interleave(16, 1)
    expected[expected.isnan().any(1)] = torch.nan
    actual = w4a16.dequantise(w4a16.pack_nvfp4(codes, scales, torch.ones(1)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_mxfp4_weights_are_exact_over_24_binades():
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes = torch.arange(256, dtype=torch.uint8).repeat(3, 2)[:, :416]
    exponents = (torch.tensor([[24], [127], [254]]) - torch.arange(26).clamp(max=24)).byte()
    codes[1, -16:], exponents[1, -1] = 0x88, 3  # a group of zeros may have any scale
    values = unpack_fp4_from_uint8(codes.contiguous(), 3, 832).double()
    expected = values * (exponents.double() - 127).exp2().repeat_interleave(32, 1)
    assert torch.equal(w4a16.dequantise(w4a16.pack_mxfp4(codes, exponents))[:3], expected)
    for flawed in 102, 255:
        exponents[1, 1] = flawed
        with pytest.raises(w4a16.UnpackableError, match="NaN, or more than 24 binades"):
            w4a16.pack_mxfp4(codes, exponents)


@pytest.mark.parametrize(("kind", "bits"), [("sym-128", 4.125), ("zeros-32", 4.625), ("nvfp4", 4.5 + 1 / 32)])
def test_packing_keeps_the_checkpoints_size(kind, bits):
    weights = random_weights(kind, 32, 1024, BF16, "cpu")
    assert 8 * sum(part.nbytes for part in weights if part is not None) == bits * 32 * 1024


@both_types
@pytest.mark.parametrize("kind", KINDS)
def test_the_gemm_against_float64(device, kind, dtype):
    depth = 384 if kind.endswith("128") else 320
    weights = random_weights(kind, 75, depth, dtype, device)
    for tokens, bias in (3, None), (19, activations(1, 75, dtype, device)[0]):
        x = activations(tokens, depth, dtype, device)
        assert_close(w4a16_gemm(x, weights, bias, rows=75), x, weights, bias)


@both_types
@pytest.mark.parametrize("kind", ["sym-128", "zeros-32", "nvfp4", "mxfp4"])
def test_the_kernel_forms_each_weight_exactly(device, kind, dtype):
    weights = random_weights(kind, 32, 128, dtype, device)
    columns = w4a16_gemm(torch.eye(128, dtype=dtype, device=device), weights)
    assert torch.equal(columns.T, w4a16.dequantise(weights).float().to(dtype))


def test_what_cannot_be_packed_says_why():
    codes, fp8 = torch.zeros(16, 64, dtype=torch.uint8), torch.ones(16, 8).to(torch.float8_e4m3fn)
    with pytest.raises(w4a16.UnpackableError, match="input width of 96 is no multiple of 64"):
        w4a16.pack_nvfp4(codes[:, :48], fp8[:, :6], torch.ones(1))
    with pytest.raises(w4a16.UnpackableError, match="groups of 16 columns"):
        w4a16.pack_int4(codes.view(torch.int32), fp8.half())
    with pytest.raises(ValueError, match=r"zeros must be torch.int32 \[2, 4\], not torch.int32 \[4, 2\]"):
        w4a16.pack_int4(codes.view(torch.int32), fp8.half()[:, :4], torch.zeros(4, 2, dtype=torch.int32))


@pytest.mark.parametrize(
    ("dtype", "depth", "rows", "message"),
    [
        (FP16, 128, None, "weights for torch.float16 must come from pack_int4"),
        (BF16, 64, None, r"x must be \[M, 128\]"),
        (BF16, 128, 16, "rows is 16, but the weights have 32"),
    ],
)
def test_bad_arguments_are_named(device, dtype, depth, rows, message):
    weights = random_weights("sym-64", 32, 128, BF16, device)
    with pytest.raises(ValueError, match=message):
        w4a16_gemm(activations(2, depth, dtype, device), weights, rows=rows)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "rows", "depth"),
    [
        ("zeros-32", BF16, 5120, 17408),
        ("zeros-128", FP16, 4104, 2176),
        ("nvfp4", FP16, 96, 576),
    ],
)
def test_every_token_bucket_at_model_sizes(device, kind, dtype, rows, depth):
    weights = random_weights(kind, rows, depth, dtype, device)
    gemm, bias = BoundGemm(w4a16.matrix_of(weights, rows), dtype), activations(1, rows, dtype, device)[0]
    for tokens in (*gemm.token_buckets, 700):
        x = activations(tokens, depth, dtype, device)
        assert_close(gemm(x, None, bias), x, weights, bias)


@pytest.mark.parametrize("extent", ["few", pytest.param("all", marks=pytest.mark.matrix)])
@pytest.mark.cross_compile
def test_each_path_compiles_within_its_cards_shared_memory(run_script, extent):
    used = run_script(__file__, extent)
    assert set(used) == {
        "sm_120 dense_dot",
        "gfx1201 dense_dot",
        "sm_90 wgmma_pipeline",
        "sm_90 _sum_parts",
    }
    limits = {"sm_120": 99 << 10, "gfx1201": 64 << 10, "sm_90": 227 << 10}
    assert all(size <= limits[name.split()[0]] for name, size in used.items()), used


def compile_all(everything):
    from cross_compile import compile_instead_of_launching

    from radiance_kernels.formats.w4a16 import hopper
    from radiance_kernels.gemm.hopper import Launch
    from radiance_kernels.gemm.plans import Plan
    from radiance_kernels.gemm.portable import Portable

    used, choices = {}, w4a16.Int4.PLANS.rows_for(5120, 17408)
    split = next(choice for choice in choices if choice.plan.parts > 1)
    cases = [("zeros-32", BF16, split), ("nvfp4", FP16, choices[0])]
    if everything:
        kinds = ("sym-128", FP16), ("zeros-32", BF16)
        cases = [(*kind, choice) for kind in kinds for choice in choices]
    for target in "sm_120", "gfx1201", "sm_90":
        binaries = compile_instead_of_launching(target)
        for kind, dtype, (tokens, plan, *_) in cases if everything or target == "sm_90" else cases[:1]:
            weights, x = random_weights(kind, 32, 512, dtype, "cpu"), activations(tokens, 512, dtype, "cpu")
            out, bias = x.new_empty(tokens, 32), x.new_empty(32)
            if target == "sm_90":
                Launch(hopper.decoder(plan, weights), plan, 512)(out, x, None, bias)
            else:
                Portable(w4a16.matrix_of(weights), Plan(8, 2, 256, 3))(out, x, None, bias)
        for binary in binaries:
            name = f"{target} {binary.name}"
            used[name] = max(used.get(name, 0), binary.metadata.shared)
    return used


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1] == "all")))
