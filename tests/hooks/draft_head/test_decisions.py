"""What the hook decides without a model: which drafters and options it takes, and when it warns or restores."""

from types import SimpleNamespace

import pytest
import torch

from radiance_hooks import HookError, LoadContext
from radiance_hooks.binding import names
from radiance_hooks.hooks.draft_head import plan, seams, traffic
from radiance_hooks.hooks.draft_head.head import DraftHead, Shard


def decide(name="Qwen3NextMTP", method="mtp"):
    model = object.__new__(names.Qwen3NextMTP if name == "Qwen3NextMTP" else type(name, (), {}))
    config = SimpleNamespace(speculative_config=SimpleNamespace(method=method), model_config=None)
    return (
        plan.drafter(model, LoadContext("", model, config, None, is_draft=True)) or model.radiance_wanted_head
    )


def test_only_known_mtp_drafters_qualify(radiance):
    radiance.install(RADIANCE_HOOK_DRAFT_HEAD="1")
    assert decide() == plan.Wanted(None, (2, 256))
    assert decide("DeepSeekMTP") == "DeepSeekMTP is not a drafter that this hook knows"
    assert decide(method="eagle3") == "the server drafts with neither MTP nor DFlash"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("bits", 3),
        ("candidates", 0),
        ("count", -1),
        ("warn_below", 90.0),
        ("check_every", -1),
        ("check_below", 95.0),
        ("check_window", 0),
    ],
)
def test_a_bad_option_is_named(radiance, option, value):
    radiance.install(
        RADIANCE_HOOK_DRAFT_HEAD="1", **{f"RADIANCE_HOOK_DRAFT_HEAD__{option.upper()}": str(value)}
    )
    with pytest.raises(HookError, match=f"the option {option} must be .*, not {value}"):
        decide()


def test_traffic_outside_the_list_is_reported_at_most_now_and_then(radiance, monkeypatch):
    radiance.install()
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    core = SimpleNamespace(radiance_traffic=traffic.Watch(range(10), least=0.9, window=10))
    assert seams.count_traffic(lambda: (None, True), core, (), {}) == (None, True)  # no step has ended yet

    def coverages_after(tokens):
        halves = EngineCoreOutput("a", tokens[:2]), EngineCoreOutput("b", tokens[2:])
        step = {client: EngineCoreOutputs(outputs=[half]) for client, half in enumerate(halves)}, True
        assert seams.count_traffic(lambda: step, core, (), {}) is step
        return [event["coverage"] for event in radiance.events("draft.outside_list")]

    assert coverages_after([1] * 9 + [99]) == coverages_after([99] * 6) == []
    assert coverages_after([1] * 4) == coverages_after([99] * 10) == [0.4]
    later = traffic.time.monotonic() + traffic.QUIET
    monkeypatch.setattr(traffic, "time", SimpleNamespace(monotonic=lambda: later))
    assert coverages_after([99] * 10) == [0.4, 0]


def test_waking_the_weights_restores_the_indices(device):
    weight = torch.eye(32, device=device).bfloat16()
    head = DraftHead(Shard(SimpleNamespace(weight=weight), 0, 32), 32, [3, 9], None)
    worker = SimpleNamespace(model_runner=SimpleNamespace(speculator=SimpleNamespace(radiance_head=head)))
    head._on_device.fill_(1234)
    seams.restore_on_waking(
        lambda tags: None, worker, (["kv_cache"],), {}
    )  # the weights may still be unmapped
    assert head.top_tokens(weight[9:10]).item() == 1234
    seams.restore_on_waking(lambda tags: None, worker, (), {"tags": ["weights"]})
    assert head.top_tokens(weight[9:10]).item() == 9


@pytest.mark.parametrize("switch", ["auto", "1"])
def test_a_quantised_head_needs_the_switch(radiance, switch):
    from radiance_hooks.hooks.draft_head import swap

    radiance.install(RADIANCE_HOOK_DRAFT_HEAD=switch)
    full = object.__new__(names.VocabParallelEmbedding)
    vars(full)["quant_method"] = object()
    model = SimpleNamespace(logits_processor=SimpleNamespace(scale=1, soft_cap=None))
    config = SimpleNamespace(speculative_config=None, model_config=SimpleNamespace(dtype=torch.bfloat16))
    reason = swap._unfit(model, full, config)
    assert (
        reason is None if switch == "1" else "quantised" in reason and "RADIANCE_HOOK_DRAFT_HEAD=1" in reason
    )
