"""`w4a16` on single layers of vLLM's routed experts: each format's packing, and the layers that stay with stock."""

from pathlib import Path

import pytest

from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.checkpoints import write_checkpoint

ROUNDING = 0.001  # to float16: of the activation, of each expert's result and of the sum


@pytest.fixture(scope="module")
def outcomes(run_script, tmp_path_factory):
    script, folder = Path(__file__).with_name("four_bit_experts.py"), tmp_path_factory.mktemp("experts")
    model = write_checkpoint(folder / "model", "bf16", family="qwen3_moe")
    environment = cpu_environment() | {
        "RADIANCE_HOOK_W4A16": "1",
        "CT_ENFORCE_EAGER": "1",
    }  # it packs in torch
    return run_script(script, folder / "store", model, environment=environment)


@pytest.mark.parametrize(
    "case",
    [
        "gptq 32",
        "gptq 128",
        "awq",
        "zero points",
        "modelopt",
        "compressed-tensors",
        "mxfp4",
        "negative",
        "portable, switched on",
    ],
)
def test_experts_compute_what_their_checkpoint_says_from_one_copy(outcomes, case):
    found = outcomes[case]
    assert (found["reason"], found["fired"]) == (None, 1)
    assert found["error"] < ROUNDING
    assert found["added_bytes"] <= 3 * 4 * 512  # a scale for each row


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("auto", "from sm_80 on. Set RADIANCE_HOOK_W4A16=1"),
        ("portable", "experts of 256 by 64 on a rank would run on our portable kernel"),
        ("narrow", "its input width of 96 is no multiple of 64"),
        ("gelu", "not plain SiLU-gated"),
        ("named", "--moe-backend asks for a kernel by name"),
        ("other family", "outside Qwen3 and its successors"),
    ],
)
def test_experts_that_stay_with_stock_say_why(outcomes, case, reason):
    assert reason in outcomes[case]["reason"] and not outcomes[case]["fired"]


@pytest.mark.parametrize("case", ["auto", "portable", "narrow", "named", "wrong kernel"])
def test_stock_gets_such_experts_untouched(outcomes, case):
    assert outcomes[case]["error"] < 2 * ROUNDING


def test_the_check_at_load_catches_five_percent(outcomes):
    assert (
        "the result is wrong" in outcomes["wrong kernel"]["failure"] and not outcomes["wrong kernel"]["fired"]
    )


def test_the_check_at_load_reaches_the_last_of_512_experts_in_a_bfloat16_model(outcomes):
    assert outcomes["512 experts"] == 511
