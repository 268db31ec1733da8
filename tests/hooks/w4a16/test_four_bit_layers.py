"""`w4a16` on single vLLM linears: each format's packing, and every way in which a layer stays with stock."""

from pathlib import Path

import pytest

from radiance_hooks.testing import cpu_environment

ROUNDING = 0.0004  # of a float16 result. Stock's kernel here also rounds NVFP4 weights.


@pytest.fixture(scope="module")
def outcomes(run_script, tmp_path_factory):
    script, store = Path(__file__).with_name("four_bit_layers.py"), tmp_path_factory.mktemp("ranks") / "store"
    return run_script(script, store, environment=cpu_environment() | {"RADIANCE_HOOK_W4A16": "1"})


@pytest.mark.parametrize(
    "case",
    [
        "gptq 32",
        "gptq 128",
        "gptq -1",
        "measured",
        "awq",
        "auto-round",
        "auto-round awq",
        "modelopt",
        "compressed-tensors",
        "negative",
    ],
)
def test_a_layer_computes_what_its_checkpoint_says_from_one_copy(outcomes, case):
    found = outcomes[case]
    assert (found["reason"], found["fired"]) == (None, 1)
    assert found["error"] < ROUNDING
    assert found["added_bytes"] <= 4 * 96 + 16  # a scale for each row, and vLLM's own scalars


def test_stock_gives_fused_nvfp4_shards_one_global_scale(outcomes):
    """The control for the cases above: their shards' scales differ by enough to show."""
    assert outcomes["w4a4"]["error"] > 0.1


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("auto", "from sm_80 on. Set RADIANCE_HOOK_W4A16=1"),
        ("slower", "stock runs the nearest measured shape faster"),
        ("narrow", "its input width of 96 is no multiple of 64"),
        ("8 bits", "not INT4 or NVFP4 in a layout that the hook reads"),
        ("w4a4", "stock runs it with quantised activations, on Nvfp4Linear"),
        ("preload", "`vllm preload` hands its weights"),
        ("invariant", "VLLM_BATCH_INVARIANT is set"),
    ],
)
def test_a_layer_that_stays_with_stock_says_why(outcomes, case, reason):
    assert reason in outcomes[case]["reason"] and not outcomes[case]["fired"]


@pytest.mark.parametrize("case", ["auto", "slower", "narrow", "wrong kernel"])
def test_stock_gets_such_a_layer_untouched(outcomes, case):
    assert outcomes[case]["error"] < 2 * ROUNDING


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("wrong kernel", "ArithmeticError: the result is wrong"),
        ("stock disagrees", "beside Int4Linear, the result"),
    ],
)
def test_the_check_at_load_catches_five_percent(outcomes, case, message):
    assert message in outcomes[case]["failure"] and not outcomes[case]["fired"]
