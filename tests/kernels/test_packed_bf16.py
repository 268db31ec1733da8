"""Packed BF16: every bit pattern comes back, and the GEMM is as close to float64 as torch's."""

import json

import pytest
import torch

from radiance_kernels.formats import packed_bf16
from radiance_kernels.formats.packed_bf16 import PackedBf16, TooManyExceptions, layout, pack, unpack
from radiance_kernels.gemm.bound import BoundGemm

EVERY_PATTERN = torch.arange(-(1 << 15), 1 << 15).to(torch.int16)
SPECIAL = [0x0000, -0x8000, 0x0001, -0x7F81, 0x7F80, -0x0080, 0x7FC0, -0x0001, 0x7F7F]


def gemm_of(packed):
    return BoundGemm(PackedBf16(packed))


def bits(weight):
    return weight.view(torch.int16)


def trained(rows, depth, seed=0, outliers=0.002):
    """Rows of different sizes, with far more exceptions than real ones have. Some blocks outgrow their headers."""
    draw = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, depth, generator=draw)
    weight[torch.rand(rows, depth, generator=draw) < outliers] *= 1e-7
    weight[rows // 2, -7:] = 3e3 * bool(outliers)
    return (weight * 2 ** (-8 * torch.rand(rows, 1, generator=draw))).bfloat16()


def comes_back(weight, device):
    packed = pack(weight.to(device))
    assert torch.equal(bits(layout.unpack_reference(packed)).cpu(), bits(weight))
    assert torch.equal(bits(unpack(packed)).cpu(), bits(weight))
    return packed


def test_every_pattern_comes_back_from_inside_a_window(device):
    by_level = EVERY_PATTERN[((EVERY_PATTERN >> 8) & 0x7F).argsort(stable=True)]
    packed = comes_back(by_level.view(128, 512).view(torch.bfloat16), device)
    assert layout.count_exceptions(packed) == 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.matrix) for seed in range(1, 5))])
def test_every_pattern_comes_back_from_any_place_among_others(device, seed):
    """Each row has a window of its own anywhere in the range, and all 65,536 patterns are strewn over the rows."""
    draw, rows, depth = torch.Generator().manual_seed(seed), 8192, 2048
    levels = torch.randint(0, 124, (rows, 1), generator=draw, dtype=torch.int16)
    rest = torch.randint(-(1 << 15), 1 << 15, (rows, depth), generator=draw, dtype=torch.int16)
    weight = (rest & ~0x7C00) + (levels << 8)
    weight.view(-1)[torch.randperm(rows * depth, generator=draw)[: 1 << 16]] = EVERY_PATTERN
    packed = comes_back(weight.view(torch.bfloat16), device)
    assert layout.count_exceptions(packed) > 60_000 and (packed.parts().headers < 0).any()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.matrix) for seed in range(2, 10))]
)
def test_any_shape_comes_back_with_special_values_and_a_row_of_every_spread(device, seed, monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1 << 15)
    draw = torch.Generator().manual_seed(seed)
    rows, units = (int(torch.randint(*span, (), generator=draw)) for span in ((500, 700), (4, 12)))
    weight = trained(rows, 64 * units, seed, outliers=0.0005)
    bits(weight)[-1] = EVERY_PATTERN[torch.randperm(1 << 16, generator=draw)[: 64 * units]]
    bits(weight)[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    bits(weight)[1 : 1 + len(SPECIAL)] = torch.tensor(SPECIAL)[:, None]
    packed = comes_back(weight, device)
    assert 8 * packed.data.nbytes <= 12.2 * -(-rows // 16) * 16 * 64 * units
    ids = torch.tensor([[rows - 1, 0, 17], [5, -1, rows]], device=device)
    expected = bits(weight)[ids.clamp(0, rows - 1).cpu()]
    for look_up in packed_bf16.packed_bf16_rows, packed_bf16.packed_bf16_rows_reference:
        assert torch.equal(bits(look_up(ids, packed)).cpu(), expected)


def test_weights_that_do_not_fit_are_refused_and_left_as_they_are():
    pruned = trained(64, 256)
    pruned[:, ::2] = 0
    before = pruned.clone()
    with pytest.raises(TooManyExceptions, match=r"% of the weights .* too many for 12\.2 bits"):
        pack(pruned)
    assert torch.equal(bits(pruned), bits(before))
    with pytest.raises(ValueError, match="float16, not bfloat16"):
        pack(pruned.half())
    with pytest.raises(ValueError, match="K a multiple of 64"):
        pack(pruned[:, :96])


def test_it_packs_into_given_words_whatever_they_held():
    weight = trained(64, 256, outliers=0)
    words = torch.full((layout.words_for(64, 256),), -1, dtype=torch.int32)
    assert pack(weight, words).data is words and torch.equal(words, pack(weight).data)


def test_bad_arguments_are_named(device):
    packed = pack(trained(32, 256, outliers=0).to(device))
    x = torch.ones(2, 256, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=r"packed data for \[64, 256\] must be"):
        PackedBf16(packed._replace(rows=64))
    with pytest.raises(ValueError, match="ids must be int32 or int64"):
        packed_bf16.packed_bf16_rows(x, packed)
    with pytest.raises(ValueError, match="starts at a multiple of 16"):
        unpack(packed, slice(8, 32))


def test_arbitrary_headers_read_nothing_outside_the_matrix(device):
    """A deep sleep discards the weights, and a request may come before the reload."""
    weight = trained(32, 256, outliers=0).abs().clamp(min=1e-3)
    packed = pack(weight.to(device))
    packed.parts().headers[..., -1] = -(1 << 30)
    assert torch.equal(unpack(packed).cpu(), weight)


def is_as_close_as_torchs(multiply, weight, tokens, has_bias):
    draw = torch.Generator().manual_seed(tokens)
    x, bias = (
        torch.randn(shape, generator=draw).to(weight) for shape in ((tokens, weight.shape[1]), len(weight))
    )
    bias = bias if has_bias else None
    exact = x.double() @ weight.double().T + (bias if has_bias else 0)
    ours, torchs = (
        (result - exact) / weight.double().norm(dim=1)
        for result in (multiply(x, None, bias), torch.nn.functional.linear(x, weight, bias))
    )
    return ours.norm() <= 1.02 * torchs.norm() and ours.abs().max() <= 2 * torchs.abs().max()


@pytest.mark.parametrize(
    ("rows", "depth", "tokens", "has_bias"),
    [
        (200, 576, 1, False),
        (200, 576, 17, True),
        (96, 1024, 64, False),
        (600, 320, 65, True),
        (600, 320, 513, False),
        (600, 320, 513, True),
    ],
)
def test_the_gemm_is_as_close_to_float64_as_torchs(device, rows, depth, tokens, has_bias, monkeypatch):
    monkeypatch.setattr("radiance_kernels.gemm.expanded._SCRATCH_WEIGHTS", 256 * 320)
    weight = trained(rows, depth).to(device)
    assert is_as_close_as_torchs(gemm_of(pack(weight)), weight, tokens, has_bias)


def reads_each_weight(multiply, weight, tokens):
    """A token with a single 1 reads one column, so a single missed exception shows."""
    ones = torch.eye(weight.shape[1]).to(weight)
    return torch.equal(torch.cat([multiply(part) for part in ones.split(tokens)]).T, weight)


def test_the_gemm_multiplies_by_exactly_the_weights(device):
    weight = trained(200, 320).to(device)
    packed = pack(weight)
    assert (packed.parts().headers < 0).any()
    assert reads_each_weight(gemm_of(packed), weight, 64)


def test_an_infinite_weight_reaches_its_own_row_only(device):
    weight = trained(32, 192, outliers=0).to(device)
    weight[3, 191], weight[20, 0] = -torch.inf, torch.nan
    result = gemm_of(pack(weight))(weight.new_ones(1, 192))[0]
    assert result[3] == -torch.inf and result[20].isnan() and result.isfinite().sum() == 30


def test_the_lookup_survives_compilation(device):
    packed, ids = pack(trained(32, 256, outliers=0).to(device)), torch.tensor([3, 30], device=device)

    def tied(ids):
        return 2 * packed_bf16.packed_bf16_rows(ids, packed)

    assert torch.equal(torch.compile(tied, fullgraph=True, backend="aot_eager")(ids), tied(ids))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth"), [(34816, 5120), (5120, 17408), (14336, 5120), (1000, 576)])
def test_every_plan_on_the_card(device, rows, depth):
    weight = trained(rows, depth).to(device)
    bound = gemm_of(pack(weight))
    for start in bound.token_buckets:
        assert is_as_close_as_torchs(bound, weight, start + 2, has_bias=start > 16), start
        assert reads_each_weight(bound, weight, start + 2), start


@pytest.mark.cross_compile
def test_the_kernels_compile_for_real_cards(run_script):
    portable = ["_packed_bf16_unpack", "_packed_bf16_rows"]
    assert run_script(__file__) == {
        "sm_120": portable,
        "gfx1201": portable,
        "sm_90": [*portable, "wgmma_pipeline", "wgmma_pipeline", "_sum_parts"],
    }


if __name__ == "__main__":
    from cross_compile import compile_instead_of_launching

    from radiance_kernels.formats.packed_bf16 import hopper, portable
    from radiance_kernels.gemm.hopper import Launch
    from radiance_kernels.gemm.plans import Plan

    names, packed = {}, pack(trained(64, 2048))
    x, out = (torch.empty(2, width, dtype=torch.bfloat16) for width in (2048, 64))
    for target in "sm_120", "gfx1201", "sm_90":
        binaries = compile_instead_of_launching(target)
        unpack(packed)
        portable.gather(x, packed, torch.arange(2))
        if target == "sm_90":
            for plan in Plan(8, 1, 128, 4, slices=4), Plan(64, 2, 128, 4, parts=3):
                Launch(hopper.decoder(plan, packed.parts()), plan, 2048)(out, x, None, out[0])
        names[target] = [binary.name for binary in binaries if binary.kernel]
    print(json.dumps(names))
