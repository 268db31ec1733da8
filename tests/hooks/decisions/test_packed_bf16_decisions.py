"""Which layers `packed_bf16` takes in a model that real vLLM has loaded, and why it leaves the others."""

import pytest
from hooks.decisions import table

HOOK = "packed_bf16"
# The weights, the family and the settings; the layers packed in the target and the drafter; a reason.
CASES = [
    ("bf16 nvidia on", 0, 0, "from sm_80 on. Set RADIANCE_HOOK_PACKED_BF16=1"),
    ("bf16 nvidia packed lora", 0, 0, "LoRA"),
    ("bf16 nvidia packed mtp draft_head", 16, 5, "draft_head reads its plain rows"),
    ("bf16 nvidia packed mtp fp8_linears", 16, 0, "the weights are quantised"),
    ("bf16 nvidia packed invariant", 0, 0, "BATCH_INVARIANT"),
    ("bf16 nvidia packed prefetch", 0, 0, "offloaded"),
    ("bf16 nvidia packed direct_reload", 0, 0, "direct weight reload"),
    ("bf16 nvidia packed float16", 0, 0, "float16, not bfloat16"),
    ("bf16 nvidia packed float32_head", 16, 0, "logits in torch.float32"),
    ("bf16 nvidia packed packed_llama_only", 0, 0, "add it to the option model_types"),
    ("bf16 vision packed", 17, 0, "only a few of its rows"),
    ("bf16 amd packed", 17, 0, "large projections"),
    ("bf16 next packed", 9, 0, "shared expert"),
    ("bf16 moe packed step_hooks", 9, 0, "shared expert"),
    ("fp8-gdn nvidia packed", 7, 0, "the weights are quantised"),
]


def row_of(case):
    return dict(zip(table.COLUMNS, case.split(maxsplit=2), strict=False))


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    items = [item for item in request.session.items if item.function is test_decision]
    return table.load([row_of(item.callspec.params["case"]) for item in items], tmp_path_factory.mktemp(HOOK))


@pytest.mark.matrix
@pytest.mark.parametrize(("case", "target", "draft", "reason"), CASES, ids=[case[0] for case in CASES])
def test_decision(loaded, case, target, draft, reason):
    result = loaded[case]
    assert "error" not in result, result["error"]
    assert not [event for event in result["events"] if event["event"] == "hook.failed"]
    applied = [e for e in result["events"] if e["event"] == "hook.applied" and e["hook"] == HOOK]
    counts = [sum(e["layers"] for e in applied if e.get("model") == model) for model in ("target", "draft")]
    assert counts == [target, draft], table.reasons(result, HOOK)
    assert reason in " ".join(table.reasons(result, HOOK))
    assert bool(result["calls"][HOOK]) == bool(target)
    if "step_hooks" in case:
        assert result["calls"]["moe_block"] == {"norm": 4, "experts": 4}
