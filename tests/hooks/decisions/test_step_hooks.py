"""When `moe_block` and `prefill_graphs` take a model that real vLLM has loaded, and why they leave it."""

import pytest
from hooks.decisions import table

matrix = pytest.mark.matrix
TAKEN = None
CASES = [
    pytest.param("", TAKEN, TAKEN),
    pytest.param("lora compiled", "LoRA", "LoRA"),  # only loaded: vLLM has no LoRA for experts on a CPU
    pytest.param("invariant", "BATCH_INVARIANT", "BATCH_INVARIANT", marks=matrix),
    pytest.param("prefetch", "offload", "offload", marks=matrix),
    pytest.param("step_hooks_auto", "RADIANCE_HOOK_MOE_BLOCK=1", "RADIANCE_HOOK_PREFILL_GRAPHS=1"),
]


def row_of(settings):
    return {"weights": "bf16", "family": "moe", "settings": f"step_hooks {settings}"}


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    items = [item for item in request.session.items if item.function is test_decision]
    rows = [row_of(item.callspec.params["settings"]) for item in items]
    return table.load(rows, tmp_path_factory.mktemp("step-hooks"))


@pytest.mark.parametrize(("settings", "moe_block", "prefill_graphs"), CASES)
def test_decision(loaded, settings, moe_block, prefill_graphs):
    result = loaded[table.name_of(row_of(settings))]
    assert "error" not in result, result["error"]
    applied = {
        event["hook"]
        for event in result["events"]
        if event["event"] == "hook.applied" and event.get("layers")
    }
    for hook, reason in {"moe_block": moe_block, "prefill_graphs": prefill_graphs}.items():
        assert (hook in applied) == (reason is TAKEN), table.reasons(result, hook)
        assert reason is TAKEN or reason in " ".join(table.reasons(result, hook))
    if result["calls"] is not None:
        assert result["calls"]["moe_block"] == ({"norm": 4, "experts": 4} if moe_block is TAKEN else {})
