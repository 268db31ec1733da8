"""The examples, under a real server."""

import json
import subprocess
import sys

import pytest
from toy_project import ROOT

from radiance_hooks.testing.server import MTP

EXAMPLES = ROOT / "examples"
PORT = str(EXAMPLES / "hardware_port" / "hooks.toml")


@pytest.fixture(scope="module")
def step_timer(tmp_path_factory):
    """The third-party package, built and installed into a folder."""
    site = tmp_path_factory.mktemp("site")
    command = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([*command, EXAMPLES / "step_timer"], check=True)
    return site


@pytest.fixture(scope="module")
def served(checkpoint, on_and_off, step_timer):
    env = {"RADIANCE_HOOKS_CONFIG": PORT, "RADIANCE_STRICT": "1", "RADIANCE_HOOK_STEP_TIMER__LIMIT_MS": "0"}
    return on_and_off(checkpoint("bf16"), "--enforce-eager", *MTP, env=env, path=[step_timer])


@pytest.mark.server
@pytest.mark.matrix
def test_the_hardware_port(served):
    on, off = served
    fired = {
        r["target"].partition(":")[2]
        for r in on.events("hook.fired", rank=0)
        if r["hook"].startswith("port_")
    }
    assert fired == {
        "prepare_chunk_offsets",
        "QwenGatedDeltaNetAttention.split_ba",
        "QwenGatedDeltaNetAttention.local_heads",
        "QwenGatedDeltaNetAttention._warmup_prefill_kernels",
        "GDNAttentionBackend.get_builder_cls",
        "MTPSpeculator.check_draft_dtypes",
        "MTPSpeculator.load_draft_model",
    }
    assert "is_first_generation is false" in on.reasons("port_speculator")
    assert on.scores == off.scores  # BF16 linears also keep our own hooks out of it
    assert "o_proj is not quantised" in on.reasons("attn_quant")


@pytest.mark.server
@pytest.mark.matrix
def test_the_third_party_package(served):
    on, off = served
    assert len(on.events("hook.fired", hook="step_timer", rank=0)) == 2
    assert on.events("hook.skipped", hook="step_timer", model="draft", reason="drafting is not timed")
    assert "step_timer: a step took" in on.output
    assert "step_timer" not in off.output


def test_doctor_passes_both_examples(project, step_timer):
    done = project.cli("doctor", "--json", RADIANCE_HOOKS_CONFIG=PORT, path=[step_timer])
    passed = {
        finding["check"] for finding in json.loads(done.stdout)["findings"] if finding["status"] == "ok"
    }
    assert {"port_gdn", "port_speculator", "step_timer"} <= passed


def test_the_config_map_is_a_valid_config(project):
    import yaml

    config_map = next(yaml.safe_load_all((EXAMPLES / "deployment" / "kubernetes.yaml").read_text()))
    real = project.write("mount/..data/hooks.toml", config_map["data"]["hooks.toml"])
    (link := project.folder / "mount" / "hooks.toml").symlink_to(real)
    hooks = json.loads(project.cli("list", "--json", RADIANCE_HOOKS_CONFIG=link).stdout)
    assert {hook["name"] for hook in hooks if hook["decided_by"] == str(link)} == {
        "fused_quant",
        "attn_quant",
    }
