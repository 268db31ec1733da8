"""The installed vLLM with its record taken away, so that it counts as a release that nobody has reviewed."""

import pytest
from changed_vllm import NEWEST, checkout_without_newest_record

from radiance_hooks import boot
from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.testing.server import MTP, model_classes

pytestmark = pytest.mark.server
ON_FP8 = {"fused_quant", "attn_quant", "fp8_gemm", "gdn_merge", "gdn_decode", "moe_block", "draft_head"}
CHANGED = {
    "lean_step",
    "prefill_graphs",
}  # they skip code of the model runner that differs in the two releases


@pytest.mark.parametrize(
    ("weights", "options", "arguments", "firing"),
    [
        pytest.param("qwen_fp8", {"family": "qwen3_5_moe", "quantise_experts": True}, MTP, ON_FP8, id="fp8"),
        pytest.param("autoround", {}, (), {"w4a16", "packed_bf16"}, id="int4", marks=pytest.mark.matrix),
        pytest.param("mxfp4", {}, (), {"mxfp4_w4a8"}, id="mxfp4", marks=pytest.mark.matrix),
    ],
)
def test_most_speed_hooks_fire_and_agree_with_stock(
    tmp_path, checkpoint, server, run, weights, options, arguments, firing
):
    common = checkpoint(weights, **options), "--enforce-eager", *model_classes("nvidia"), *arguments
    switches = {f"RADIANCE_HOOK_{hook.upper()}": "1" for hook in firing | CHANGED}
    hooked, shim = server(*common, env=switches), str(checkout_without_newest_record(tmp_path))
    hooked.environment["PYTHONPATH"] = hooked.environment["PYTHONPATH"].replace(boot.shim_folder(), shim)
    on, off = run(hooked, server(*common, hooks=False))
    [warning] = on.events("vllm.untested", vllm=NEWEST)
    assert f"as in {SUPPORTED[-2]}. These stay off: " in warning["reason"]
    assert all(hook in warning["reason"] for hook in CHANGED)
    fired = {event["hook"] for event in on.events("hook.fired")}
    assert fired >= firing and not fired & CHANGED
    assert all(f"has changed since vLLM {SUPPORTED[-2]}" in on.reasons(hook) for hook in CHANGED)
    assert on.agrees_with(off)
