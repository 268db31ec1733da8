"""Hooks on against off under CUDA graphs, with the classes and linears that a card really runs.

They need a full vLLM install, with FlashInfer and DeepGEMM.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fused_sites import EVERY_SITE

from radiance_hooks.testing.server import MTP

pytestmark = [pytest.mark.gpu, pytest.mark.server]
AUTO = {"RADIANCE_HOOK_FUSED_QUANT": "auto", "RADIANCE_HOOK_ATTN_QUANT": "auto"}
FEW_GRAPHS = ("--cudagraph-capture-sizes", "1", "3", "32")


@pytest.fixture
def wide(checkpoint):
    from radiance_hooks.testing.checkpoints import WIDE_HEADS

    return lambda weights, **options: checkpoint(weights, quantise_mtp=True, **WIDE_HEADS, **options)


def fired(run):
    return {event["hook"] for event in run.events("hook.fired")}


def side_by_side(run, *servers):
    with ThreadPoolExecutor(len(servers)) as pool:
        return [only for [only] in pool.map(run, servers)]


@pytest.mark.parametrize(
    ("weights", "arguments"),
    [
        pytest.param("fp8", (), id="fp8"),
        pytest.param("block_fp8", (), id="block"),
        pytest.param("fp8", MTP, id="mtp"),
    ],
)
def test_hooks_agree_with_stock_and_a_wrong_gemm_does_not(wide, server, run, weights, arguments):
    common = wide(weights), *FEW_GRAPHS, *arguments
    probes = ["STANDALONE_QUANT"] + ["WRONG_GEMM"] * (not arguments)
    off, on, *controls = side_by_side(
        run,
        server(*common, gpu=True, hooks=False),
        *(server(*common, gpu=True, env=AUTO | {f"RADIANCE_HOOK_{probe}": "1"}) for probe in probes),
    )
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off)
    assert not any(control.agrees_with(off) for control in controls)
    assert "Capturing" in on.output
    assert "standalone_quant" not in fired(on) and fired(on) >= {"fp8_gemm", "gdn_merge"}
    steps = [event["site"] for event in on.events("hook.fired", hook="gdn_decode")]
    assert steps == ["drafts" if arguments else "plain"]


@pytest.mark.parametrize(
    ("preset", "share"),
    [pytest.param("27b-block-fp8", "0.45", id="plain"), pytest.param("27b-block-fp8-mtp", "0.8", id="mtp")],
)
def test_qwens_fp8_under_default_flags(tmp_path, server, run, preset, share):
    """Four layers of the 27B. The hooked server has all of vLLM's defaults, but leaves others a share of the card."""
    from benchmarks.preset_server import write_preset

    common = tmp_path, *write_preset(preset, tmp_path, layers=4)
    limits = "--max-model-len", "8192", "--max-num-batched-tokens", "8192", "--kv-cache-memory-bytes", "1G"
    options = {"gpu": True, "score": lambda server: server.shared_logprobs(1700, steps=16, beside=8000)}
    off, on = run(
        server(*common, *limits, hooks=False, **options),
        server(*common, "--gpu-memory-utilization", share, env=AUTO, small=False, **options),
    )
    assert "FlashInferFp8DeepGemmDynamicBlockLinearKernel" in off.output
    assert on.sites() == EVERY_SITE and fired(on) >= {"fp8_gemm", "gdn_merge", "gdn_decode"}
    assert on.agrees_with(off)
    assert on.cached_tokens > 0 and off.cached_tokens > 0


def test_offloaded_mxfp4_weights_stay_with_stock(wide, on_and_off):
    on, off = on_and_off(wide("mxfp4"), *FEW_GRAPHS, "--offload-group-size", "4", gpu=True, env=AUTO)
    assert "weights are offloaded" in on.reasons("mxfp4_w4a8")
    assert on.agrees_with(off)
