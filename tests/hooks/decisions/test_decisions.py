"""What the speed hooks decide for each weight format, model family and setting: see table.txt."""

import pytest
from hooks.decisions import table
from hooks.decisions.cases import HOOKS

from radiance_hooks.testing.releases import release_path


def rows():
    default, _, further = table.TABLE.read_text().partition("# Only with --matrix")
    for text, marks in (default, ()), (further, pytest.mark.matrix):
        for row in filter(None, map(table.cells, text.splitlines())):
            yield pytest.param(row, id=table.name_of(row).replace(" ", "/"), marks=marks)


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    """Loads the selected rows only, so `-k` saves time."""
    selected = [item.callspec.params["row"] for item in request.session.items if item.function is test_row]
    return table.load(selected, tmp_path_factory.mktemp("decisions"))


@pytest.mark.parametrize("row", list(rows()))
def test_row(loaded, row):
    """The counts must match. A hook may give further reasons than those in the table."""
    result = loaded[table.name_of(row)]
    actual = table.outcome(result)
    assert actual["calls"] == row["calls"], result.get("error")
    failed = [event["hook"] for event in result["events"] if event["event"] == "hook.failed"]
    assert failed == [hook for hook in HOOKS if "FAILED" in row[hook]]
    for event in result["events"]:
        if event["event"] == "hook.skipped" and "check at load" in event["reason"]:
            assert event["level"] == "warning"
    for hook in HOOKS:
        (layers, *words), (expected_layers, *expected_words) = actual[hook].split(), row[hook].split()
        assert layers == expected_layers, (hook, table.reasons(result, hook))
        assert set(words) >= set(expected_words), (hook, table.reasons(result, hook))


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["0.29.0", "0.32.0"])
def test_a_rotated_linear_gets_unquantised_input_on_releases_that_do_not_ask_for_it(tmp_path, version):
    row = {"weights": "fp8", "family": "generic", "settings": "rotation"}
    [result] = table.load([row], tmp_path, release_path(version)).values()
    assert "error" not in result, result["error"]
    assert result["calls"]["fused_quant"] == {"add_rms": 8}
    assert "out_proj has an online rotation" in " ".join(table.reasons(result, "fused_quant"))
