"""The W4A8 GEMM against float64: in the interpreter, and on a card in both weight layouts."""

import json

import pytest
import torch

from radiance_hooks.hooks.mxfp4_w4a8 import backends
from radiance_hooks.testing.quantise import dequantise_mxfp4
from radiance_kernels import mxfp4_gemm, reference
from radiance_kernels.formats import mxfp4
from radiance_kernels.gemm import plans
from radiance_kernels.producers.quantise import quantise_reference

both_layouts = pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.gpu)])
# The result's own rounding is 0.002. Hopper's FP8 tensor cores keep fewer bits of their sum than fp32 does.
LIMITS = {False: 0.0025, True: 0.005}


def stored(rows, depth, device, span=11):
    generator = torch.Generator(device).manual_seed(rows + depth)
    options = {"dtype": torch.uint8, "device": device, "generator": generator}
    codes = torch.randint(256, (rows, depth // 2), **options)
    exponents = torch.randint(span + 1, (rows, depth // 32), **options) + torch.randint(
        9, (rows, 1), **options
    )
    return mxfp4.Weights(codes, exponents + (116 - span))


def activations(tokens, depth, device):
    generator = torch.Generator(device).manual_seed(tokens)
    x = torch.randn(tokens, depth, device=device, generator=generator)
    return quantise_reference(x * (1 + torch.arange(tokens, device=device) % 7)[:, None], None)


def laid_out(weights, packed):
    return mxfp4.pack(weights.codes, weights.exponents) if packed else weights


def assert_close(actual, expected, packed):
    """For each token and for each row, so that a few wrong ones cannot hide among many."""
    assert actual.shape == expected.shape
    error = actual.double() - expected
    assert error.norm() <= LIMITS[packed] * expected.norm()
    for axis in 0, 1:
        if expected.shape[axis] >= 16:
            assert (error.norm(dim=axis) <= 3 * LIMITS[packed] * expected.norm(dim=axis)).all()


def exact(q, scale, weights, bias=None):
    return reference.mxfp4_gemm(q, scale, weights, bias, dtype=torch.float64)


def test_the_checkpoint_layout_means_what_the_format_says():
    weights = stored(5, 96, "cpu")
    assert torch.equal(mxfp4.dequantise(weights), dequantise_mxfp4(weights.codes, weights.exponents).double())


@pytest.mark.parametrize("rows", [1, 24, 2100])
def test_packing_loses_nothing_and_grows_nothing(device, rows):
    weights = stored(rows, 384, device)
    weights.codes[0, :16], weights.exponents[0, 0] = 0x80, 254  # a block of zeros may have any exponent
    packed = laid_out(weights, True)
    values = mxfp4.dequantise(packed)
    assert torch.equal(values[:rows], mxfp4.dequantise(weights))
    assert not values[rows:].any()
    assert 8 * sum(part.nbytes for part in packed) <= 4.25 * values.numel()


def test_packed_matrices_join_by_concatenation(device):
    parts = stored(32, 256, device), stored(24, 256, device)
    joined = mxfp4.Weights(*map(torch.cat, zip(*(laid_out(part, True) for part in parts), strict=True)))
    assert torch.equal(mxfp4.dequantise(joined)[:56], torch.cat([mxfp4.dequantise(part) for part in parts]))


def test_packing_refuses_what_it_would_round(device):
    weights = stored(16, 256, device, span=0)
    weights.exponents[9, 3] -= 11
    assert mxfp4.unpackable(weights.codes, weights.exponents) is None
    weights.exponents[9, 3] -= 1
    with pytest.raises(ValueError, match="span more than 11 binades"):
        laid_out(weights, True)
    weights.exponents[0, 0] = 255
    assert "NaN" in mxfp4.unpackable(weights.codes, weights.exponents)
    assert "multiple of 128" in mxfp4.unpackable(*stored(16, 96, device)[:2])


def test_rounding_to_the_span_gives_the_nearest_weights_that_fold():
    codes = torch.arange(256, dtype=torch.uint8).roll(-7).repeat(2, 2)
    exponents = torch.stack([130 - torch.arange(32), torch.full((32,), 90)]).byte()
    rounded = mxfp4.rounded_to_span(codes, exponents)
    assert mxfp4.unfoldable(codes, exponents) and not mxfp4.unfoldable(*rounded)
    before, after = (mxfp4.dequantise(mxfp4.Weights(*parts)) for parts in ((codes, exponents), rounded))
    assert torch.equal(before[1], after[1]) and torch.equal(before[0, : 12 * 32], after[0, : 12 * 32])
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double() * 2.0 ** (130 - 11 - 127)
    low = before[0, 12 * 32 :]
    assert torch.equal((after[0, 12 * 32 :] - low).abs(), (low.abs()[:, None] - sizes).abs().amin(1))
    assert not mxfp4.unfoldable(*mxfp4.rounded_to_span(codes, exponents.fill_(255)))


def test_a_block_far_below_its_rows_largest_still_counts(device):
    weights = stored(16, 256, device, span=0)
    weights.exponents[:, 1:] += 40
    q, scale = activations(16, 256, device)
    q.view(torch.uint8)[:, 32:] = 0  # so that the small block is all there is
    assert_close(mxfp4_gemm(q, scale, weights), exact(q, scale, weights), False)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "rows", "depth"), [(1, 96, 512), (3, 24, 384), (17, 136, 128), (70, 7, 640)]
)
def test_partial_tiles_narrow_layers_and_bias(device, packed, dtype, tokens, rows, depth):
    weights, (q, scale) = stored(rows, depth, device), activations(tokens, depth, device)
    for bias in None, torch.linspace(-0.2, 0.3, rows, dtype=dtype, device=device):
        actual = mxfp4_gemm(q, scale, laid_out(weights, packed), bias, rows=rows, dtype=dtype)
        assert actual.dtype == dtype
        assert_close(actual, exact(q, scale, weights, bias), packed)


def test_any_width_and_any_span_in_the_checkpoint_layout(device):
    weights, (q, scale) = stored(40, 160, device, span=60), activations(20, 160, device)
    assert_close(mxfp4_gemm(q, scale, weights), exact(q, scale, weights), False)


def test_bad_arguments_are_named(device):
    weights, (q, scale) = stored(32, 128, device), activations(2, 128, device)
    for error, message, call in [
        (TypeError, "float8_e4m3fn", lambda: mxfp4_gemm(q.float(), scale, weights)),
        (ValueError, r"must be \[M, 128\]", lambda: mxfp4_gemm(q[:, :64], scale, weights)),
        (ValueError, "exponents must be", lambda: mxfp4_gemm(q, scale, weights._replace(exponents=scale))),
        (ValueError, "come from pack", lambda: mxfp4_gemm(q, scale, weights._replace(row_scale=scale))),
        (ValueError, "bias must be", lambda: mxfp4_gemm(q, scale, weights, scale)),
        (ValueError, "rows is 31", lambda: mxfp4_gemm(q, scale, weights, rows=31)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("option", "has_humming", "depth", "span", "tokens", "expected"),
    [
        ("auto", True, 256, 11, 8, "hopper"),
        ("auto", True, 256, 11, 256, "humming"),
        ("auto", False, 256, 11, 256, "hopper"),
        ("triton", True, 256, 11, 256, "hopper"),
        ("humming", True, 256, 11, 8, "humming"),
        ("auto", True, 192, 11, 8, "humming"),
        ("triton", True, 192, 11, 8, "portable"),
        ("humming", True, 192, 30, 8, "portable"),
        ("auto", True, 256, 30, 8, "portable"),
    ],
)
def test_the_back_end_on_hopper(monkeypatch, option, has_humming, depth, span, tokens, expected):
    """By this table, ours is twice as fast at 8 tokens and takes three times as long at 256."""
    plan = plans.Plan(8, 1, 256, 3)
    rows = plans.Row(8, plan, False, 1, 2), plans.Row(256, plan, False, 3, 1)
    monkeypatch.setattr(mxfp4.Mxfp4.PLANS, "rows_for", lambda *shape: rows)
    monkeypatch.setattr(mxfp4, "reads_packed", lambda device: True)
    backend, reason = backends.choose(option, has_humming, stored(32, depth, "cpu", span), tokens)
    assert (backend, reason is not None) == (expected, expected == "portable")


def test_packed_weights_trace_with_a_dynamic_token_count():
    graphs = []

    def capture(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: (None,)

    weights, (q, scale) = laid_out(stored(24, 256, "cpu"), True), activations(5, 256, "cpu")
    for tensor in q, scale:
        torch._dynamo.mark_dynamic(tensor, 0)
    torch.compile(lambda *x: mxfp4_gemm(*x, weights, rows=24), backend=capture, fullgraph=True)(q, scale)
    [call] = [node for node in graphs[0].graph.nodes if "mxfp4_gemm" in str(node.target)]
    tokens, rows = call.meta["example_value"].shape
    assert isinstance(tokens, torch.SymInt) and rows == 24


@pytest.mark.gpu
@both_layouts
def test_offsets_beyond_32_bits(device, packed):
    weights, (q, scale) = stored(34_816, 128, device), activations(61_700, 128, device)
    actual = mxfp4_gemm(q, scale, laid_out(weights, packed), dtype=torch.float16)
    assert_close(actual[-32:], exact(q[-32:], scale[-32:], weights), packed)


@pytest.mark.cross_compile
def test_the_expansion_compiles(run_script):
    assert run_script(__file__) == ["_mxfp4_expand"]


if __name__ == "__main__":
    from cross_compile import compile_instead_of_launching

    from radiance_kernels.formats.mxfp4 import expanded

    binaries = compile_instead_of_launching("sm_90")
    expanded.expand(laid_out(stored(32, 512, "cpu"), True))
    print(json.dumps([binary.name for binary in binaries if binary.kernel]))
