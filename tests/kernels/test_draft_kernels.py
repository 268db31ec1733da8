"""The draft head's kernels against their twins: in the interpreter, or on the card where there is one."""

import pytest
import torch
from torch.nn.functional import linear

import radiance_kernels as kernels
from radiance_kernels import reference
from radiance_kernels.draft.coarse_copy import CoarseCopy, empty_leading

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def strided(tensor):
    """The same values, as some columns of a wider buffer of NaN."""
    wide = tensor.new_full((len(tensor), tensor.shape[1] + 32), torch.nan)
    wide[:, 16:-16] = tensor
    return wide[:, 16:-16]


def coarse_inputs(device, tokens, count, width, bits, dtype=BF16):
    """Whole activations whose largest is 127, so that their int8 codes leave no room for rounding."""
    x = torch.randint(-127, 128, (tokens, width), device=device).to(dtype)
    x[:, 3] = 127
    copy = CoarseCopy.empty(x, count, bits)
    return strided(x), copy.codes.random_(-128, 128), copy.scales.uniform_(0.5, 2), bits


@pytest.mark.parametrize(
    ("tokens", "count", "width", "bits", "dtype"),
    [
        (1, 272, 128, 2, BF16),
        (9, 130, 576, 2, FP16),
        (20, 16, 1024, 4, BF16),
        (67, 144, 200, 2, BF16),
        (0, 16, 128, 2, BF16),
        pytest.param(1, 4000, 5120, 2, BF16, marks=pytest.mark.gpu),
        pytest.param(32, 4000, 5120, 2, BF16, marks=pytest.mark.gpu),
    ],
)
def test_coarse_scores_equal_the_twins(device, tokens, count, width, bits, dtype):
    inputs = coarse_inputs(device, tokens, count, width, bits, dtype)
    assert torch.equal(kernels.coarse_scores(*inputs), reference.coarse_scores(*inputs))


@pytest.mark.parametrize(
    ("tokens", "count", "width", "bits", "dtype"),
    [
        (1, 272, 128, 2, BF16),
        (9, 130, 576, 4, FP16),
        (67, 144, 200, 2, BF16),
        *(pytest.param(tokens, 4000, 5120, 2, BF16, marks=pytest.mark.gpu) for tokens in (1, 16, 32, 64)),
    ],
)
def test_leading_columns_take_the_place_of_their_codes(device, tokens, count, width, bits, dtype):
    """The scales are whole numbers too, so every sum is exact, also where the compiler fuses a multiply-add."""
    x, codes, scales, bits = coarse_inputs(device, tokens, count, width, bits, dtype)
    x[:, 20], x[:, 5] = 127, 4096  # an outlier in a leading column must not coarsen the others' int8 codes
    leading = torch.randint(-8, 9, (count, 16), device=device).to(BF16)
    scores = kernels.coarse_scores(x, codes, scales.ceil_(), bits, leading)
    assert torch.equal(scores, reference.coarse_scores(x, codes, scales, bits, leading))
    others = torch.nn.functional.pad(x[:, 16:], (16, 0))
    parts = reference.coarse_scores(others, codes, scales, bits), 2 * x[:, :16].float() @ leading.float().T
    assert ((scores - sum(parts)).abs() <= (parts[0].abs() + parts[1].abs()) / 128).all()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("case", ["few rows", "constant column", "repeated column"])
def test_a_singular_covariance_still_ranks_the_rows(device, case, dtype):
    table = 0.02 * torch.randn(40 if case == "few rows" else 1024, 192, device=device)
    table[:, 7] = {"constant column": 0.5, "repeated column": table[:, 8]}.get(case, table[:, 7])
    table, x = table.to(dtype), torch.randn(1, 192, device=device).to(dtype)
    copy, leading = CoarseCopy.empty(table, len(table), 2), empty_leading(table, len(table))
    state = torch.get_rng_state()
    copy.fill(table, torch.arange(len(table), device=device), leading)
    assert torch.equal(torch.get_rng_state(), state)  # a seeded server must sample what it would without us
    scores = kernels.coarse_scores(linear(x, copy.whitener), copy.codes, copy.scales, 2, leading)
    assert torch.corrcoef(torch.cat([scores.float(), x.float() @ table.float().T]))[0, 1] > 0.92


def test_zero_and_nan_tokens_leave_the_others_alone(device):
    x, *copy = coarse_inputs(device, 4, 272, 128, 2)
    clean = kernels.coarse_scores(x, *copy)
    x[1], x[2] = 0, torch.nan
    scores = kernels.coarse_scores(x, *copy)
    assert torch.equal(scores[[0, 3]], clean[[0, 3]]) and not scores[1].any()


@pytest.mark.parametrize(("bits", "least"), [(2, 0.92), (4, 0.99)])
def test_the_copy_ranks_rows_that_share_a_large_direction(device, bits, least):
    """As in trained heads: the rows have a mean and a dominant direction, which the hidden states avoid."""
    direction = torch.nn.functional.normalize(torch.randn(192, device=device), dim=0)
    table = torch.randn(1024, 192, device=device) + 3 + 40 * torch.randn(1024, 1, device=device) * direction
    x = torch.randn(4, 192, device=device)
    table, x = table.to(BF16), (x - (x @ direction)[:, None] * direction).to(BF16)
    table[5] = torch.nan
    rows = torch.cat([torch.arange(1023, 15, -1), torch.tensor([5] + [-1] * 15)]).to(device)
    copy = CoarseCopy.empty(table, len(rows), bits)
    copy.fill(table, rows)
    scores = kernels.coarse_scores(linear(x, copy.whitener), copy.codes, copy.scales, bits).float()
    assert scores[:, -15:].isnan().all()
    for coarse, exact in zip(scores[:, :-16], x.float() @ table[rows[:-16]].float().T, strict=True):
        assert torch.corrcoef(torch.stack([coarse, exact]))[0, 1] > least


@pytest.mark.parametrize(
    ("slices", "length", "width", "dtype"),
    [(3, 48, 200, BF16), (1, 16, 1536, FP16), pytest.param(64, 3888, 5120, BF16, marks=pytest.mark.gpu)],
)
def test_rescore_equals_the_twin(device, slices, length, width, dtype):
    x, table = (strided(torch.randint(-8, 9, (n, width), device=device).to(dtype)) for n in (3, 100))
    rows = torch.randint(100, (slices, length), dtype=torch.int32, device=device)
    rows[0, 2:] = -1  # a slice with fewer rows than picks
    ids = torch.where(rows < 0, -1, rows + 1000)
    coarse = (torch.randn(3, slices * length, device=device) * 4).round().add(0.5).to(BF16)  # with ties
    coarse[1] -= 100
    coarse[2] = torch.nan
    coarse[:, 2:length] = torch.nan
    scores, chosen = kernels.rescore(x, coarse, table, rows, ids)
    expected = reference.rescore(x, coarse, table, rows, ids)
    assert torch.equal(chosen, expected[1]) and torch.equal(scores, expected[0])
    assert (chosen[:, 2:4] == -1).all() and scores[:, 2:4].isneginf().all()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_rescore_scales_the_rows_of_an_int8_table(device, dtype):
    """Before it is scaled, the first row's sum is beyond float16."""
    x = torch.randint(1, 9, (2, 200), device=device).to(dtype)
    table = torch.randint(-127, 128, (32, 200), dtype=torch.int8, device=device)
    table[0], scales = 127, 2.0 ** -torch.randint(4, 9, (32,), device=device)
    rows = torch.arange(32, dtype=torch.int32, device=device).view(8, 4)  # so every row is picked
    inputs = x, torch.randn(2, 32, device=device).to(BF16), table, rows, rows
    scores, ids = kernels.rescore(*inputs, scales)
    assert torch.equal(scores, (x.double() @ table.double().T * scales).gather(1, ids.long()).to(dtype))
    assert all(map(torch.equal, (scores, ids), reference.rescore(*inputs, scales)))
    with pytest.raises(ValueError, match="scales must be"):
        kernels.rescore(*inputs, scales[1:])


@pytest.mark.parametrize("count", [2, 200, 20_000])
@pytest.mark.parametrize("gathered", [False, True])
def test_top_and_spread_equal_the_twins(device, count, gathered):
    scores = torch.randn(5, count, device=device).mul(2).round().to(BF16)  # with ties
    ids = torch.randperm(count + 7, device=device)[:count].int()
    ids[-1], scores[:, -1] = -1, 100
    scores[1], scores[2], scores[3, 0] = torch.nan, -torch.inf, torch.nan
    ids = ids.expand(5, -1)
    if gathered:
        scores, ids = torch.stack((scores.float(), ids.float()), dim=2).unbind(2)
    for wanted in 16, 1:
        best = kernels.top_candidates(scores, ids, wanted)
        assert all(map(torch.equal, best, reference.top_candidates(scores, ids, wanted)))
    token = best[1][:, 0]
    logits = kernels.spread_candidates(scores, ids, count + 7, BF16)
    expected = reference.spread_candidates(scores, ids, count + 7, BF16)
    torch.testing.assert_close(logits, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(token[[0, 4]], logits[[0, 4]].argmax(1)) and token[1] == 0


def test_wrong_arguments_are_named(device):
    x, codes, scales, _ = coarse_inputs(device, 1, 16, 512, 2)
    with pytest.raises(ValueError, match="bits must be 2 or 4, not 3"):
        kernels.coarse_scores(x, codes, scales, 3)
    with pytest.raises(ValueError, match=r"codes must be contiguous int8 \[2, 16, 128\]"):
        kernels.coarse_scores(x, codes, scales, 4)
    with pytest.raises(ValueError, match=r"leading must be contiguous bfloat16 \[16, 16\]"):
        kernels.coarse_scores(x, codes, scales, 2, x)
    rows = torch.zeros(1, 16, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"coarse must be contiguous torch.bfloat16 \[1, 16\]"):
        kernels.rescore(x, x, x, rows, rows)
    with pytest.raises(ValueError, match="must both be"):
        kernels.top_candidates(x, rows, 1)


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets_are_rescored():
    table = torch.zeros(420_000, 5120, dtype=BF16, device="cuda")
    table[-16:] = torch.randint(-8, 9, (16, 5120), device="cuda")
    rows = torch.arange(len(table) - 16, len(table), dtype=torch.int32, device="cuda")[None]
    inputs = table[-1:], torch.randn(1, 16, device="cuda").to(BF16), table, rows, rows
    assert all(map(torch.equal, kernels.rescore(*inputs), reference.rescore(*inputs)))
