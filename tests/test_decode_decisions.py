"""Which layers and steps `gdn_decode` takes on a Hopper card. The server tests show that it then fires."""

from types import SimpleNamespace

import pytest
import torch

from radiance_hooks import LoadContext


@pytest.fixture
def decide(monkeypatch):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    from radiance_hooks.hooks.gdn_decode import plan

    monkeypatch.setattr(plan, "_obstacle", lambda *arguments: None)
    monkeypatch.setattr(plan, "unmeasured", lambda hook: None)

    def reason(key="kFp8DynamicTokenSym", compiled=False, lora=None, state=torch.float32):
        out_proj = SimpleNamespace(
            quant_method=None, input_size_per_partition=128, _input_quant_key=getattr(quant_utils, key, None)
        )
        gdn = SimpleNamespace(out_proj=out_proj, num_spec=0, get_state_dtype=lambda: (torch.bfloat16, state))
        model = torch.nn.Module()
        model.do_not_compile = not compiled
        found = plan.take_over(gdn, LoadContext("", model, SimpleNamespace(lora_config=lora), None, False))
        assert hasattr(gdn, "radiance_decoder") == (found is None)
        return found

    return reason


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"key": "none"}, "per-token FP8"),
        ({"key": "kFp8Dynamic128Sym"}, "per-token FP8"),
        ({"lora": object()}, "per-token FP8"),
        ({"compiled": True}, "compiled"),
        ({"state": torch.bfloat16}, "float32 state"),
    ],
)
@pytest.mark.parametrize("switch", ["auto", "1"])
def test_auto_takes_only_what_is_measured_faster(radiance, decide, layer, words, switch):
    radiance.install(RADIANCE_HOOK_GDN_DECODE=switch)
    assert decide() is None
    if switch == "1":
        assert decide(**layer) is None
    else:
        assert words in decide(**layer) and "RADIANCE_HOOK_GDN_DECODE=1" in decide(**layer)


@pytest.mark.parametrize(("requests", "ours"), [(0, False), (1, True), (64, True), (65, False)])
def test_large_plain_steps_stay_with_vllm(requests, ours):
    from radiance_hooks.hooks.gdn_decode.site import Decoder

    step = SimpleNamespace(
        num_decodes=requests, num_actual_tokens=requests, non_spec_state_indices_tensor=torch.arange(100)
    )
    assert (Decoder(drafts=False)._requests(step) is not None) == ours
