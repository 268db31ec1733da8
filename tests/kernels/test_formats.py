"""Every registered format's dense GEMM: against float64, and through the compiler for each card."""

import json
import sys

import pytest
import torch
from cross_compile import SHARED_BYTES, WITHOUT_FP8, compile_instead_of_launching, inner_loop

from radiance_kernels import reference
from radiance_kernels.formats import FORMATS
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.candidates import candidates
from radiance_kernels.gemm.plans import Row

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")
every_format = pytest.mark.parametrize("name", FORMATS)
BF16, FP16 = torch.bfloat16, torch.float16
LARGE = [(16480, 5120), (5120, 17408), (96, 5120), (4104, 2176)]


def bound(name, rows, depth, device, dtype=BF16):
    torch.manual_seed(rows + depth)
    kind = FORMATS[name]
    return BoundGemm(kind.packed(*kind.made_up(rows, depth, dtype, device)), dtype)


def inputs_for(gemm, tokens):
    """Tokens differ in size, and so do groups of columns."""
    device = gemm.matrix.device
    sizes = torch.randn(tokens, gemm.depth // 128, device=device).exp().repeat_interleave(128, 1)
    x = (torch.randn(tokens, gemm.depth, device=device) * sizes).to(gemm.dtype)
    return reference.gate_mul_quant(x, None, **gemm.matrix.INPUT)


def limit_of(gemm):
    """The result's own rounding is 0.0017 or 0.0002. Hopper's FP8 tensor cores keep fewer bits of a long sum."""
    if gemm.matrix.INPUT.get("plain"):
        return 0.0025 if gemm.dtype == BF16 else 0.0004
    return 0.005 if gemm.matrix.NAME == "mxfp4" and gemm.matrix.has_pipeline() else 0.0025


def check(gemm, tokens, has_bias=False):
    """Tokens and rows are also judged singly, so that none can hide."""
    bias = torch.linspace(-2, 3, gemm.rows, device=gemm.matrix.device).to(gemm.dtype) if has_bias else None
    given = *inputs_for(gemm, tokens), bias
    actual, expected = gemm(*given), reference.gemm(gemm.matrix, *given)
    error, limit = actual - expected, limit_of(gemm)
    assert actual.dtype == gemm.dtype and error.norm() <= limit * expected.norm(), tokens
    for axis in 0, 1:
        if expected.shape[axis] >= 16:
            assert (error.norm(dim=axis) <= 2 * limit * expected.norm(dim=axis)).all(), tokens


@every_format
@pytest.mark.parametrize(("rows", "depth"), [(200, 384), (40, 128)])
def test_each_variant_with_partial_tiles(device, name, rows, depth):
    gemm = bound(name, rows, depth, device)
    for tokens in sorted({*(count for count in gemm.token_buckets if count < 200), 3, 16, 64, 100}):
        check(gemm, tokens, has_bias=tokens % 2)


@every_format
def test_float16_works_or_is_refused(device, name):
    if name == "packed_bf16":
        with pytest.raises(TypeError, match="and so must the activations be"):
            bound(name, 75, 384, device, FP16)
    else:
        check(bound(name, 75, 384, device, FP16), 19, has_bias=True)


@every_format
@pytest.mark.parametrize("tokens", [3, 20])
def test_slices_rows_of_zeros_and_of_nan_and_no_tokens(device, name, tokens):
    gemm = bound(name, 32, 512, device)
    x, scale = inputs_for(gemm, tokens)
    expected, wider = gemm(x, scale), torch.full((tokens, 600), torch.nan, device=device).to(x.dtype)
    assert torch.equal(gemm(wider[:, 7:519].copy_(x), scale), expected)
    x[0], x[1] = torch.zeros(512).to(x), wider[1, -1]
    actual = gemm(x, scale)
    assert not actual[0].any() and actual[1].isnan().all() and torch.equal(actual[2:], expected[2:])
    assert gemm(*inputs_for(gemm, 0)).shape == (0, 32)


@every_format
@pytest.mark.parametrize("depth", [128, 576, 2176, 5120, 8704, 17408])
def test_any_shape_gets_plans_that_fit_it(name, depth):
    table = FORMATS[name].PLANS
    for rows in 16, 4120, 14336, 248_320:
        for _, plan, *_ in table.rows_for(rows, depth):
            assert plan.columns in (8, 16, 32, 64, 128, 256)
            assert plan.slices == 1 or depth % (128 * plan.slices) == 0
    assert table.row_for(10**6, 5120, depth) == table.rows_for(5120, depth)[-1]


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize(("rows", "depth"), LARGE)
def test_every_token_bucket_at_model_sizes(device, name, rows, depth):
    gemm = bound(name, rows, depth, device)
    for tokens in (*gemm.token_buckets, gemm.matrix.MOST_TOKENS or 700):
        check(gemm, tokens, has_bias=tokens > 16)


@every_format
def test_the_portable_kernels_candidates(device, name, monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setattr("radiance_kernels.gemm.candidates.multiprocessors", lambda device: 4)
    gemm = bound(name, 1088 if device == "cuda" else 48, 2176, device)
    rows = {row for count in (8, 64) for row in candidates(gemm.matrix, count)}
    rows = (
        rows if device == "cuda" else {(row.plan.parts, row.plan.depth): row for row in sorted(rows)}.values()
    )
    assert {row.plan.parts for row in rows} == {1, 2}
    for row in rows:
        gemm.use([row])
        check(gemm, row.tokens - 5, has_bias=True)


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_the_order_of_columns_for_older_tritons_gives_the_same_product(device, name, monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setattr("radiance_kernels.gemm.fragments.needs_fours", lambda device: True)
    gemm = bound(name, 40, 384, device)
    assert gemm.matrix.tiles().in_fours
    for tokens in 1, 19:
        check(gemm, tokens, has_bias=True)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_int4_goes_through_scratch_memory_for_many_tokens(device, dtype, monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setattr("radiance_kernels.gemm.expanded._SCRATCH_WEIGHTS", 256 * 640)
    gemm = bound("int4", 600, 640, device, dtype)
    assert gemm.choice(300).expand and not gemm.choice(64).expand
    for has_bias in False, True:
        check(gemm, 300, has_bias)


@pytest.mark.cross_compile
@pytest.mark.parametrize("extent", ["few", pytest.param("all", marks=pytest.mark.matrix)])
def test_each_path_compiles_within_its_cards_limits(run_script, extent):
    found = run_script(__file__, extent)
    assert {name for name, *_ in found} == set(FORMATS)
    for name, target, kernel, shared, loop, is_first in found:
        assert kernel == ("wgmma_pipeline" if target == "sm_90" else "dense_dot")
        assert shared <= SHARED_BYTES[target] and not {"LDL", "STL"} & set(loop), (name, target)
        if target in ("sm_80", "sm_86", "sm_89", "sm_120"):
            assert "LDGSTS" in loop, f"{name} does not copy ahead on {target}"
            if is_first and name not in ("packed_bf16", "mxfp4"):
                assert not {"STS", "STSM"} & set(loop), f"{name} is not decoded in registers on {target}"


def compile_all(everything):
    """The last call of each path shows that the buckets compile all that another token count needs."""
    from radiance_kernels.formats import mxfp4
    from radiance_kernels.gemm import hopper, matrix  # noqa: F401

    found = []
    for target in SHARED_BYTES if everything else ("sm_86", "sm_90", "sm_120", "gfx1201"):
        binaries = compile_instead_of_launching(target)
        mxfp4.is_hopper = matrix.is_hopper = lambda device, answer=target == "sm_90": answer
        for name in (name for name in FORMATS if "plain" in FORMATS[name].INPUT or target not in WITHOUT_FP8):
            gemm = bound(name, 32, 1024, "cpu")
            rows = gemm.matrix.PLANS.rows_for(5120, 17408) if target == "sm_90" else gemm.choices
            gemm.use([Row(*row[:2]) for row in (rows if everything else rows[:1])])
            for tokens in gemm.token_buckets:
                gemm(*inputs_for(gemm, tokens), torch.zeros(32, dtype=BF16))
            variants = len(set(binaries))
            gemm(*inputs_for(gemm, 16 if everything else 2), torch.zeros(32, dtype=BF16))
            assert len(set(binaries)) == variants
            gemms = {each for each in binaries if each.name != "_sum_parts"}
            found += [
                (name, target, each.name, each.metadata.shared, inner_loop(each), each is binaries[0])
                for each in gemms
            ]
            binaries.clear()
        if target != "sm_90":
            gemm = bound("int4", 32, 1024, "cpu")
            gemm(*inputs_for(gemm, 300))
            assert [each.name for each in binaries] == ["_expand"]
    return found


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1] == "all")))
