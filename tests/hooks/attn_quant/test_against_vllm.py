"""What the patterns match and what they leave, and NVFP4 against vLLM's reference quantiser."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from radiance_hooks.testing import cpu_environment, private_environment

pytestmark = pytest.mark.server
LEFT_ALONE = ("per-token forward_native, one gate a row", "per-token forward_native, not attention")


@pytest.fixture(scope="module")
def results(device):
    command = [sys.executable, Path(__file__).with_name("against_vllm.py"), device]
    env = cpu_environment() if device == "cpu" else private_environment()
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stderr[-6000:]
    print(child.stdout)
    return json.loads(child.stdout.splitlines()[-1])


def test_nvfp4_equals_the_reference_quantiser(results):
    assert results["nvfp4"] == {"values": 0, "scales": 0, "scale range": [0, 448]}


def test_each_scheme_is_fused_within_rounding(results, device):
    fused = {name: result for name, result in results["patterns"].items() if name not in LEFT_ALONE}
    assert len(fused) == (5 if device == "cpu" else 10)  # a card also has vLLM's compiled quantisers
    assert {name: matches for name, (matches, _) in fused.items()} == dict.fromkeys(fused, 1)
    # Stock also rounds the sigmoid, so some codes differ by a step. FP8's own error is about 0.027.
    assert max(error for _, error in fused.values()) < 0.02


def test_other_computations_are_left_alone(results):
    assert [results["patterns"][name][0] for name in LEFT_ALONE] == [0, 0]
