"""A rank that fails or declines alone leaves no other rank waiting, and all ranks end with the same hooks."""

from pathlib import Path

import pytest

from radiance_hooks.testing import cpu_environment

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory, run_script):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    model = write_checkpoint(tmp_path_factory.mktemp("two-ranks") / "model", family="qwen3_5_moe")
    environment = cpu_environment() | {"RADIANCE_HOOK_MOE_BLOCK": "1"}
    return run_script(Path(__file__).with_name("two_ranks.py"), model, *cases, environment=environment)


@pytest.fixture
def ranks(outcomes, case):
    for rank in outcomes[case]:
        assert "error" not in rank, rank["error"]
        assert rank["collectives at load"] == []  # a rank without hooks could not take part in one
        assert rank["drafts"] == rank["expected"]
    return outcomes[case]


@pytest.mark.parametrize("case", ["healthy"])
def test_healthy_ranks_agree_and_a_reload_fails_on_both(ranks):
    assert [rank["head"] for rank in ranks] == ["list"] * 2
    assert all(rank["draft_head"][2]["logits"] and rank["draft_head"][2]["refresh"] == 1 for rank in ranks)
    assert ranks[0]["sizes"] == ranks[1]["sizes"] and max(ranks[0]["sizes"]) == 992
    assert [rank["reload"] for rank in ranks] == ["it failed on another rank", "reload_weights has no memory"]


@pytest.mark.parametrize(
    ("case", "cause", "hooks"),
    [
        ("fails_early", "has no memory", ["draft_head", "prefill_graphs"]),
        pytest.param("declines", "another card", ["draft_head", "prefill_graphs"], marks=matrix),
        pytest.param("fails_in_the_exchange", "all_reduce has no memory", ["draft_head"], marks=matrix),
        pytest.param("other_list", "another vocabulary list", ["draft_head"], marks=matrix),
    ],
)
def test_both_ranks_stay_stock(ranks, cause, hooks):
    assert [rank["head"] for rank in ranks] == [None, None]
    assert [rank["sizes"] is None for rank in ranks] == ["prefill_graphs" in hooks] * 2
    for hook in hooks:
        (first_state, first_reason, _), (second_state, second_reason, _) = (rank[hook] for rank in ranks)
        assert first_state == second_state == "skipped"
        assert "on another rank" in first_reason and cause in second_reason
