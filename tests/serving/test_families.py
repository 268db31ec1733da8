"""Flash-Next, Qwen3 and Llama against stock."""

import pytest
from speed_hooks import HOOKS, ON

from radiance_hooks.testing.fp4local import write_fp4local
from radiance_hooks.testing.server import MTP

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix
CLASSES = {"Qwen4ExpForCausalLM": "model", "Qwen4ExpMTP": "mtp"}
FLASH_NEXT = (
    "--enforce-eager",
    *(
        f"--model-class-overrides.{name}=vllm.models.qwen4_exp.nvidia.{module}:{name}"
        for name, module in CLASSES.items()
    ),
)


def fired(run):
    return {(event["hook"], event.get("site")) for event in run.events("hook.fired")}


@matrix
def test_flash_next_in_fp8_with_its_drafter(checkpoint, on_and_off):
    model = checkpoint("qwen_fp8", family="flash_next", quantise_experts=True)
    on, off = on_and_off(model, *FLASH_NEXT, *MTP, env=ON)
    assert {hook for hook, _ in fired(on)} >= {hook.lower() for hook in HOOKS} - {"w4a16"}
    assert fired(on) >= {
        ("fused_quant", "gdn"),
        ("fused_quant", "silu"),
        ("attn_quant", "gate"),
        ("lean_step", "steady"),
    }
    assert on.agrees_with(off)


@matrix
def test_flash_next_in_the_layout_of_fp4_local(checkpoint, server, run, tmp_path):
    arguments = *FLASH_NEXT, "--tokenizer", str(checkpoint("bf16"))
    ours, plain = (
        write_fp4local(tmp_path / "ours"),
        write_fp4local(tmp_path / "plain", None, "bf16", subfolder=""),
    )
    on, off = run(server(ours, *arguments, env=ON), server(plain, *arguments, hooks=False))
    assert fired(on) >= {("moe_block", "experts"), ("gdn_decode", "plain")} and on.agrees_with(off)


@pytest.mark.parametrize(
    ("family", "weights", "arguments"),
    [
        ("llama", "autoround", ()),
        pytest.param("llama", "fp8", (), marks=matrix),
        pytest.param("llama", "static_fp8", ("--enforce-eager",), marks=matrix),
        pytest.param("llama", "qwen_fp8", ("--enforce-eager",), marks=matrix),
        pytest.param("qwen3", "qwen_fp8", (), marks=matrix),
        pytest.param("qwen3", "nvfp4_all", (), marks=matrix),
    ],
)
def test_the_norms_and_the_activation_join_the_chain(checkpoint, server, run, family, weights, arguments):
    model = checkpoint(weights, family=family, num_hidden_layers=2)
    on, off = run(server(model, *arguments, env=ON), server(model, "--enforce-eager", hooks=False))
    expected = {
        "add_rms",
        *["silu"] * (weights != "static_fp8"),
        *["residual"] * (family == "llama" and not arguments),
    }
    assert {site for hook, site in fired(on) if hook == "fused_quant"} == expected, on.reasons("fused_quant")
    assert on.agrees_with(off)
