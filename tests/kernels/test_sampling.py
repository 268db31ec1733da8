"""The sampling kernels against float64. tests/hooks/fused_sampler compares them with vLLM's sampler."""

import pytest
import torch
from sampling_cases import RANDOM, WORST, Case

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")
VOCABULARY = 4133  # three chunks, of which the last ends inside a group
PENALTIES = {"repetition": 1.3, "frequency": 0.4, "presence": 1.5}
QWEN = {"top_k": 20, "top_p": 0.95, "presence": 1.5}


@pytest.fixture(scope="module")
def noise(device):
    """vLLM defines its Triton functions only where it finds a card, or runs on our CPU platform."""
    if device == "cpu":
        return RANDOM
    from radiance_hooks.hooks.fused_sampler.noise import NOISE

    return NOISE


def random_logits(device, rows, vocabulary=VOCABULARY, dtype=torch.bfloat16):
    return (3 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(1))).to(device, dtype)


def least_likely(distribution):
    return int((distribution == distribution[distribution > 0].min()).nonzero().max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 64},
        QWEN,
        {"top_k": 50, "top_p": 0.6, "temperature": 0.7, **PENALTIES},
        {"top_k": 40, "min_p": 0.1, "top_p": 0.9, "temperature": 1.7},
        {"top_k": 20, "top_p": 1e-6},
        {"temperature": 0, **PENALTIES},
    ],
    ids=str,
)
def test_the_cut_is_at_the_references_last_token(device, settings, dtype):
    logits = random_logits(device, 2, dtype=dtype)
    best = logits.topk(12).indices.flatten().tolist()
    case = Case(device, VOCABULARY, generated=best[::3] + best[::6], prompt=best[1::3], **settings)
    assert case.sample(logits, WORST) == [least_likely(case.distribution(row)) for row in logits]


@pytest.mark.parametrize("places", [range(100, 130), range(5, VOCABULARY, 61), range(VOCABULARY)], ids=str)
@pytest.mark.parametrize(("top_p", "last"), [(1, 19), (0.5, 9)])
def test_of_tokens_that_tie_the_first_stay(device, places, top_p, last):
    """Half of the zeros are negative."""
    logits = torch.full((1, VOCABULARY), -9.0, device=device)
    logits[0, places], logits[0, places[::2]] = 0.0, -0.0
    assert Case(device, VOCABULARY, top_k=20, top_p=top_p).sample(logits, WORST) == [places[last]]


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"temperature": 0}], ids=str)
def test_a_bias_is_added_before_the_penalties(device, settings):
    """Token 9 then has the score 5. The other way round it would have 8, and win."""
    logits = torch.zeros(1, VOCABULARY, device=device)
    logits[0, [5, 9, 3000]] = torch.tensor([50.0, -2.0, 1.0], device=device)
    bias = [(5, -100), (9, 12), (3000, 4.5)]
    case = Case(device, VOCABULARY, generated=[9], repetition=2, bias=bias, **settings)
    assert case.sample(logits, WORST) == [3000] == [least_likely(case.distribution(logits[0]))]


def test_a_top_k_above_the_vocabulary_cuts_nothing(device):
    logits = random_logits(device, 1, 10)
    assert Case(device, 10, top_k=50).sample(logits, WORST) == [int(logits.argmin())]


@pytest.mark.parametrize("settings", [QWEN, {}, {"temperature": 0}], ids=str)
def test_rows_with_one_token_or_none_leave_their_neighbours_alone(device, noise, settings):
    logits, case = random_logits(device, 6), Case(device, VOCABULARY, **settings)
    clean = case.sample(logits, noise)
    logits[0], logits[1], logits[2], logits[3] = -torch.inf, torch.nan, -torch.inf, torch.nan
    logits[2, -1], logits[3, 2100], logits[4, 77] = -50, 1, torch.inf
    expected = [0, 0, VOCABULARY - 1, 2100, 77, clean[5]]
    assert case.sample(logits, noise) == expected
    drafts = [[5], [2100], [5]]  # they are judged by the rows 0, 2 and 4
    assert [tokens[0] for tokens in case.verify(logits, drafts, noise)] == [0, VOCABULARY - 1, 77]


def test_processed_logits_get_only_top_k_and_top_p(device):
    logits = random_logits(device, 2, dtype=torch.float32)
    plain = Case(device, VOCABULARY, top_k=20, top_p=0.9)
    applied = Case(
        device, VOCABULARY, top_k=20, top_p=0.9, temperature=0.3, min_p=0.5, presence=9, generated=range(4000)
    )
    assert applied.sample(logits, WORST, processed=True) == plain.sample(logits, WORST)


def test_a_request_ends_at_its_first_rejected_draft(device, noise):
    logits = random_logits(device, 12)
    best = logits.argmax(1).tolist()
    drafts = [best[:3], [best[4], 1, best[6]], [], [-1, best[10]]]
    case = Case(device, VOCABULARY, temperature=0)
    assert case.verify(logits, drafts, noise) == [best[:4], best[4:6], best[8:9], best[9:10]]
    fixed = case.verify(logits, drafts, noise, rates=[1.0, 1.0, 0.0])
    assert fixed == [best[:3], [best[4], 1, best[6]], best[8:9], best[9:10]]


def test_accepted_drafts_count_for_the_penalties_of_later_rows(device, noise):
    logits = torch.zeros(3, VOCABULARY, device=device)
    logits[:, [7, 3000, 9]] = torch.tensor([5.0, 4.0, 3.0], device=device)
    assert Case(device, VOCABULARY, temperature=0, presence=9).verify(logits, [[7, 3000]], noise) == [
        [7, 3000, 9]
    ]


def test_logits_that_are_a_slice_of_wider_rows(device):
    logits, case = random_logits(device, 3, VOCABULARY + 11), Case(device, VOCABULARY, **QWEN)
    logits[:, VOCABULARY:] = 99
    assert case.sample(logits[:, :VOCABULARY], WORST) == case.sample(
        logits[:, :VOCABULARY].contiguous(), WORST
    )
    with pytest.raises(ValueError, match=f"penalties are for {VOCABULARY} tokens"):
        case.sample(logits, WORST)


def is_drawn_from(tokens, distribution):
    """Pearson's test, which a right sampler fails once in a thousand seeds."""
    seen, expected = (
        torch.bincount(torch.tensor(tokens), minlength=len(distribution)),
        len(tokens) * distribution,
    )
    if seen[expected == 0].any():
        return False
    distance = ((seen - expected) ** 2 / expected)[expected > 0]
    return torch.special.gammaincc(torch.tensor((len(distance) - 1) / 2).double(), distance.sum() / 2) > 1e-3


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize("filters", [{"top_k": 5, "top_p": 0.9}, {}], ids=["top-k", "temperature"])
@pytest.mark.parametrize(
    ("draws", "wrong_by"),
    [
        (120, 3),
        pytest.param(1500, 1.4, marks=pytest.mark.matrix),
        pytest.param(400_000, 1.03, marks=pytest.mark.gpu),
    ],
)
def test_the_distribution_is_the_references_and_a_wrong_temperature_shows(
    device, noise, filters, drafts, draws, wrong_by
):
    """With drafts, each request has the second likeliest token as its draft."""
    row = torch.full((40,), -torch.inf, device=device)
    row[3:39:6] = torch.tensor([0.0, 2.5, 1.5, 0.5, 2.0, -0.25], device=device)
    right, wrong = (
        Case(device, 40, seed=7, temperature=temperature, presence=1.25, generated=[27], **filters)
        for temperature in (0.9, 0.9 * wrong_by)
    )
    if drafts:
        results = right.verify(row.expand(2 * draws, -1), [[15]] * draws, noise)
        tokens, bonus = [result[0] for result in results], [result[1] for result in results if result[1:]]
        assert is_drawn_from(bonus, right.distribution(row, (15,)))
    else:
        tokens = right.sample(row.expand(draws, -1), noise)
    assert is_drawn_from(tokens, right.distribution(row))
    assert not is_drawn_from(tokens, wrong.distribution(row))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(device):
    logits = torch.zeros(8700, 248320, dtype=torch.bfloat16, device=device)
    logits[-1, -1] = 1
    assert Case(device, 248320, top_k=1).sample(logits, WORST)[-2:] == [0, 248319]
