"""What the speed hooks decide when a changed copy of vLLM, numbered as the next release, loads a model."""

import pytest
from changed_vllm import Copy
from hooks.decisions import table
from hooks.decisions.cases import HOOKS

EXPECTED = {
    table.name_of(row): row for row in filter(None, map(table.cells, table.TABLE.read_text().splitlines()))
}


def load(folder, copy, *names):
    rows = [dict(zip(table.COLUMNS, name.split(maxsplit=2), strict=False)) for name in names]
    results = table.load(rows, folder, copy.folder)
    assert not [result["error"] for result in results.values() if "error" in result]
    return results


def layers(cells):
    return {hook: cells[hook].split()[0] for hook in HOOKS}


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    copy = Copy(tmp_path_factory.mktemp("next")).rename("Fp8LinearMethod", "Float8Linear")
    copy.replace(
        "config/compilation.py", "    debug_dump_path: ", "    new_trick: bool = False\n    debug_dump_path: "
    )
    names = "fp8 nvidia on", "mxfp4 nvidia on", "qwen_fp8 vision on", "fp8 nvidia unseen_setting"
    return load(tmp_path_factory.mktemp("loads"), copy, *names)


@pytest.mark.parametrize("name", ["fp8 nvidia on", "mxfp4 nvidia on"])
def test_a_renamed_class_and_a_new_setting_that_is_not_set_cost_other_formats_nothing(renamed, name):
    outcome = table.outcome(renamed[name])
    assert (layers(outcome), outcome["calls"]) == (layers(EXPECTED[name]), EXPECTED[name]["calls"])


def test_the_format_of_the_renamed_class_loses_only_what_needs_it(renamed):
    result = renamed["qwen_fp8 vision on"]
    assert "Fp8LinearMethod does not exist" in " ".join(table.reasons(result, "fused_quant"))
    assert result["calls"]["fp8_gemm"]


def test_a_setting_that_we_have_never_seen_switches_the_hooks_off_and_is_named(renamed):
    result = renamed["fp8 nvidia unseen_setting"]
    assert not any(result["calls"][hook] for hook in HOOKS)
    for hook in HOOKS:
        assert "compilation_config.new_trick is set" in " ".join(table.reasons(result, hook))


def test_a_linear_whose_forward_gains_a_factor_is_left_to_vllm(tmp_path):
    """Eight of the 19 linears are row-parallel, and have not changed."""
    call = "output_parallel = apply_flattened(apply, input_)\n"
    copy = Copy(tmp_path / "next").replace("model_executor/layers/linear.py", call, f"{call[:-1]} * 1.1\n")
    results = load(tmp_path, copy, "fp8 nvidia on", "mxfp4 nvidia on", "bf16 nvidia on").values()
    for result, hook in zip(results, ("fp8_gemm", "mxfp4_w4a8", "gdn_merge"), strict=True):
        taken = layers(table.outcome(result))
        assert (taken[hook], taken["gdn_merge"]) == ("0" if hook == "gdn_merge" else "8", "0")
        assert "check at load" in " ".join(table.reasons(result, hook))
