"""Real vLLM loads the presets, made narrower, and `radiance_random` gives them weights of the right size."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from radiance_hooks.bench.presets import PRESETS, text_config
from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.server import model_classes

HERE = Path(__file__).parent
HIDDEN, LAYERS, FP8 = 256, 4, "float8_e4m3fn"
# Each preset, and the type of its experts.
USUAL = {"35b-a3b-block-fp8-mtp": FP8, "35b-a3b-fp8": FP8, "30b-a3b-block-fp8": FP8}
FURTHER = {"35b-a3b-bf16": "bfloat16", "122b-a10b-block-fp8": FP8, "397b-a17b-block-fp8": FP8}
FURTHER |= {"qwen3-next-80b-block-fp8": FP8, "9b-bf16": None, "tiny-bf16": None}

# Each 4-bit preset, and the kinds of module that its layout quantises.
MIXERS = {"qkv_proj", "o_proj", "in_proj_qkvz", "out_proj"}
MLP = {"gate_up_proj", "down_proj"}
FOUR_BIT = {
    "27b-gptq": MLP,
    "27b-awq": MIXERS | MLP,
    "27b-autoround": MIXERS | MLP,
    "27b-nvfp4": MIXERS | MLP | {"lm_head"},
    "27b-nvfp4-mtp": MIXERS | MLP | {"lm_head"},
    "27b-nvfp4-all": MIXERS | MLP,
    "35b-a3b-gptq": {"routed_experts"},
    "35b-a3b-autoround": MIXERS | {"routed_experts"},
    "35b-a3b-nvfp4": MIXERS | MLP | {"routed_experts", "lm_head"},
    "122b-a10b-nvfp4": {"routed_experts"},
}


def narrow_case(name, folder):
    folder.mkdir()
    arguments = PRESETS[name].write(folder, LAYERS)
    config = json.loads((folder / "config.json").read_text())
    text = text_config(config)
    text.update(hidden_size=HIDDEN, vocab_size=512, **({"num_experts": 16} if "num_experts" in text else {}))
    (folder / "config.json").write_text(json.dumps(config))
    arguments += "--kv-cache-dtype", "bfloat16"  # the CPU platform has no FP8 cache
    probe = {"RADIANCE_HOOK_GAINS_SEEN": "1", "RADIANCE_HOOK_WEIGHTS_SEEN": "0"} if name in FOUR_BIT else {}
    return {
        "arguments": ["--model", str(folder), "--enforce-eager", *arguments, *model_classes("nvidia")],
        "environment": {
            "MATRICES": str(folder),
            "RADIANCE_HOOKS_CONFIG": str(HERE / "probes" / "hooks.toml"),
            **probe,
        },
        "forward": False,
    }


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    """The folder of each selected preset, after one process has loaded them all."""
    root = tmp_path_factory.mktemp("presets")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    (root / "cases.json").write_text(json.dumps([narrow_case(name, root / name) for name in names]))
    command = [sys.executable, HERE.parent / "hooks" / "decisions" / "load_cases.py", root / "cases.json"]
    environment = cpu_environment() | {"PYTHONPATH": str(HERE / "probes")}
    subprocess.run(command, env=environment, check=True, timeout=900)
    return {
        name: (root / name, json.loads((root / f"{at}.json").read_text())) for at, name in enumerate(names)
    }


@pytest.mark.parametrize(
    "name", [*USUAL, *(pytest.param(name, marks=pytest.mark.matrix) for name in FURTHER)]
)
def test_preset(loaded, name):
    folder, result = loaded[name]
    assert "error" not in result, result["error"]
    width = text_config(json.loads((folder / "config.json").read_text())).get("moe_intermediate_size")
    experts = (USUAL | FURTHER)[name]
    for model in ("target", "draft") if name.endswith("-mtp") else ("target",):
        matrices = json.loads((folder / f"{model}.json").read_text())

        def ending(*suffixes, matrices=matrices):
            return [matrix for key, matrix in matrices.items() if key.endswith(suffixes)]

        plain = ending(".gate.weight", "expert_gate.weight", "_ba.weight", "conv1d.weight", "head.weight")
        assert {matrix["dtype"] for matrix in plain} == {"bfloat16"}
        linears = ending("gate_up_proj.weight", "down_proj.weight", "qkv_proj.weight", "qkvz.weight")
        assert {matrix["dtype"] for matrix in linears} == {experts or "bfloat16"}
        if experts is None:
            continue
        spreads = {".gate.weight": HIDDEN, "w13_weight": HIDDEN, "w2_weight": width * LAYERS}
        for suffix, terms in spreads.items():
            found = [matrix["spread"] for matrix in ending(suffix)]
            assert found == pytest.approx([terms**-0.5] * (LAYERS if model == "target" else 1), rel=0.1)
        for matrix in ending("w13_weight", "w2_weight"):
            assert matrix["dtype"] == experts and (matrix["scales"] > 16) == (experts == FP8)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if "35b" in name else pytest.mark.matrix) for name in FOUR_BIT]
)
def test_four_bit_preset(loaded, name):
    folder, result = loaded[name]
    assert "error" not in result, result["error"]
    found = json.loads((folder / "gains.json").read_text())
    plain = "Unquantized", "NoneType", "ModelOptKVCache", "CompressedTensorsKVCache"
    quantised = {module for module, method in found["methods"].items() if not method.startswith(plain)}
    assert {module.rpartition(".")[2] for module in quantised} - {"experts"} == FOUR_BIT[name]
    for module, gain in found["gains"].items():
        last = module.endswith(("down_proj", "out_proj", "o_proj"))
        assert gain == pytest.approx(LAYERS**-0.5 if last else 1, rel=0.15), module
    width = text_config(json.loads((folder / "config.json").read_text())).get("moe_intermediate_size")
    assert len(found["experts"]) == (2 * LAYERS if width else 0)
    for matrix, spread in found["experts"].items():  # the CPU platform has expanded them
        assert spread == pytest.approx((HIDDEN if "w13" in matrix else width * LAYERS) ** -0.5, rel=0.15)
