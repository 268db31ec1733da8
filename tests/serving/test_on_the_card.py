"""Hooks on against off under CUDA graphs, with the classes and linears that a card really runs."""

import pytest

from radiance_hooks.testing.server import MTP

pytestmark = [pytest.mark.gpu, pytest.mark.server]
ARGUMENTS = ("--gdn-prefill-backend", "triton", "--no-enable-prefix-caching")
AUTO = {"RADIANCE_HOOK_FUSED_QUANT": "auto", "RADIANCE_HOOK_ATTN_QUANT": "auto"}


@pytest.mark.parametrize(
    ("weights", "arguments", "sites"),
    [
        pytest.param("fp8", (), {"add_rms", "silu", "gdn", "gate"}, id="fp8"),
        pytest.param("block_fp8", (), {"add_rms", "gdn", "gate"}, id="block"),
        pytest.param("fp8", MTP, {"add_rms", "silu", "gdn", "gate"}, id="mtp"),
    ],
)
def test_hooks_agree_with_stock(checkpoint, on_and_off, weights, arguments, sites):
    from radiance_hooks.testing.checkpoints import WIDE_HEADS

    model = checkpoint(weights, quantise_mtp=True, **WIDE_HEADS)
    probe = {"RADIANCE_HOOK_STANDALONE_QUANT": "1"}
    on, off = on_and_off(model, *ARGUMENTS, *arguments, gpu=True, env=AUTO | probe)
    assert on.sites() == sites
    assert on.agrees_with(off)
    assert "Capturing" in on.output
    assert not on.events("hook.fired", hook="standalone_quant")
    steps = [event["site"] for event in on.events("hook.fired", hook="gdn_decode")]
    assert steps == ["drafts" if arguments else "plain"] * (weights == "fp8")
    for hook in "fp8_gemm", "gdn_merge":
        assert bool(on.events("hook.fired", hook=hook)) == (weights == "fp8")
