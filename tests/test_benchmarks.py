"""The end-to-end benchmark's guard."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("stock", "hooked", "refusal"),
    [
        ([], ["lifecycle", "fused_quant", "attn_quant"], None),
        ([], ["lifecycle", "fused_quant"], "attn_quant never fired in the arm 'hooks'"),
        (["fused_quant"], ["fused_quant", "attn_quant"], "hooks fired in the arm 'stock': ['fused_quant']"),
    ],
)
def test_an_arm_is_refused_unless_just_its_hooks_fired(monkeypatch, stock, hooked, refusal):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from engines import Arm, Case, Comparison

    comparison = Comparison("case", Case({}, {"hooks": Arm(("fused_quant", "attn_quant"))}))
    monkeypatch.setattr(comparison, "_ask", lambda arm, method: {"stock": stock, "hooks": hooked}[arm])
    assert comparison.refusal() == refusal
