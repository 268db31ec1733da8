"""A real `vllm serve` of an MXFP4-CSF checkpoint, which no vLLM reads by itself."""

import pytest

from radiance_hooks.formats.checkpoint.convert import convert
from radiance_hooks.formats.checkpoint.survey import survey
from radiance_hooks.testing.checkpoints import write_checkpoint
from radiance_hooks.testing.server import Server


@pytest.mark.server
@pytest.mark.matrix
def test_mxfp4_csf_gives_its_plain_twins_log_probabilities(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "mxfp4")
    done = convert(plain, survey(plain), tmp_path / "csf", "csf")
    with Server(plain, "--enforce-eager") as twin:
        expected = twin.logprobs(steps=2)
        assert twin.events("hook.skipped", hook="csf_scales", reason="the checkpoint has no CSF scales")
    with Server(tmp_path / "csf", "--enforce-eager", env={"RADIANCE_REQUIRE": "csf_scales"}) as server:
        assert server.logprobs(steps=2) == expected
        (event,) = server.events("hook.fired", hook="csf_scales")
        assert event["matrices"] == {"mxfp4_csf": done.converted} and done.converted > 20
        assert server.events("hook.skipped", hook="ple_table", reason="the checkpoint has no NVFP4 PLE table")
