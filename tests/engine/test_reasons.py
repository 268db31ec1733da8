"""A hook that changes no layer gives the one reason that explains most."""

import pytest

from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import Hook, LogSettings

NO_EXPERTS, NOT_FP8 = (Unconcerned("no experts"), "target"), (Unconcerned("not FP8"), "target")


@pytest.mark.parametrize(
    ("skips", "reason", "left_out"),
    [
        ([NO_EXPERTS, NOT_FP8], "no experts", []),
        ([NOT_FP8, ("LoRA", "target"), NO_EXPERTS], "LoRA", ["LoRA"]),
        ([("too narrow", "draft"), ("LoRA", "target")], "LoRA", ["too narrow", "LoRA"]),
    ],
)
def test_an_obstacle_outranks_an_absence_and_the_target_the_drafter(monkeypatch, skips, reason, left_out):
    monkeypatch.setenv("RADIANCE_RUN_ID", "r1")
    ledger = Ledger(Hook("mine"), EventLog(LogSettings()))
    for why, model in skips:
        ledger.skipped(why, partly=True, model=model)
    ledger.nothing_applied()
    assert (ledger.status().reason, ledger.partial_reasons) == (reason, left_out)
    assert type(ledger.status().reason) is str  # vLLM sends no subclass between its processes
