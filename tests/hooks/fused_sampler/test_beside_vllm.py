"""Under a seed, our kernels give the tokens of vLLM's sampler. lean_step's scripted engines show it in an engine."""

from pathlib import Path

import pytest

from radiance_hooks.testing import cpu_environment, private_environment


@pytest.mark.parametrize(
    ("environment", "steps", "vocabulary"),
    [
        pytest.param(cpu_environment, 2, 2100, id="cpu"),
        pytest.param(private_environment, 400, 248320, id="card", marks=pytest.mark.gpu),
    ],
)
def test_the_same_tokens_from_the_same_logits(run_script, environment, steps, vocabulary):
    script = Path(__file__).with_name("beside_vllm.py")
    found = run_script(script, str(steps), str(vocabulary), environment=environment())
    print(found)
    for batch in "fused", "processed":
        plain, drafted = found.pop(f"{batch} 0"), found.pop(f"{batch} 3")
        assert plain["differing"] == drafted["differing"] == 0
        assert plain["tokens"] == drafted["requests"] < drafted["tokens"] < 4 * drafted["requests"]
    assert set(found.values()) == {None}  # the other batches are stock's
