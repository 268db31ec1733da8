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


def narrow_case(name, folder):
    folder.mkdir()
    arguments = PRESETS[name].write(folder, LAYERS)
    config = json.loads((folder / "config.json").read_text())
    text = text_config(config)
    text.update(hidden_size=HIDDEN, vocab_size=512, **({"num_experts": 16} if "num_experts" in text else {}))
    (folder / "config.json").write_text(json.dumps(config))
    return {
        "arguments": ["--model", str(folder), "--enforce-eager", *arguments, *model_classes("nvidia")],
        "environment": {
            "MATRICES": str(folder),
            "RADIANCE_HOOKS_CONFIG": str(HERE / "probes" / "hooks.toml"),
        },
        "forward": False,
    }


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    """The folder of each selected preset, after one process has loaded them all."""
    root = tmp_path_factory.mktemp("presets")
    names = [item.callspec.params["name"] for item in request.session.items if item.function is test_preset]
    (root / "cases.json").write_text(json.dumps([narrow_case(name, root / name) for name in names]))
    command = [sys.executable, HERE.parent / "hooks" / "decisions" / "load_cases.py", root / "cases.json"]
    environment = cpu_environment() | {"PYTHONPATH": str(HERE / "probes"), "VLLM_CACHE_ROOT": str(root)}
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
