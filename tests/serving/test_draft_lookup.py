"""`draft_lookup` in real servers, beside stock with the same drafter. The heads are float32, to have no ties."""

import json

import pytest
from metrics_page import samples

from radiance_hooks.testing.server import model_classes

pytestmark = [pytest.mark.server, pytest.mark.matrix]
COMMON = "--enforce-eager", "--hf-overrides", '{"head_dtype": "float32"}'
ON = {"RADIANCE_HOOK_DRAFT_LOOKUP": "1", "RADIANCE_HOOK_FUSED_QUANT": "0", "RADIANCE_HOOK_ATTN_QUANT": "0"}
LINE = (
    "The harbour opens at six, the ferry leaves at seven, and the market closes when the last boat is back.\n"
)


def sites(run, **fields):
    return {event["site"] for event in run.events("hook.fired", hook="draft_lookup", **fields)}


def copies(run, kind):
    return max(samples(run.metrics, f"radiance_draft_lookup_{kind}_tokens").values())


def test_smollm2_copies_its_prompt_as_stock_does(on_and_off, tmp_path):
    """The drafter has random weights, so only copies are accepted."""
    from huggingface_hub import snapshot_download

    from radiance_hooks.testing.drafters import write_drafter

    def answers(server):
        requests = {"max_tokens": 45}, {"max_tokens": 45, "stop": ["market"]}, {"max_tokens": 7}
        grammar = {"max_tokens": 20, "structured_outputs": {"regex": "[A-Za-z, ]{30}[0-9]{3}"}}
        choices = [server.complete(LINE * 3, ignore_eos=False, **each) for each in (*requests, grammar)]
        return [(choice["text"], choice["finish_reason"]) for choice in choices]

    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    drafter = write_drafter(tmp_path, model, sliding_window=16) | {"num_speculative_tokens": 3}
    arguments = *COMMON, "--speculative-config", json.dumps(drafter)
    # Stock takes a step for each token, and the interpreter up to 15 seconds for a step of this model.
    on, off = on_and_off(model, *arguments, env=ON, score=answers, timeout=1800)
    assert on.scores == off.scores and on.scores[0][0].startswith(LINE)
    assert on.scores[1] == (LINE.partition("market")[0], "stop") and on.scores[3][0][30:].isdecimal()
    assert sites(on) == {"drafter", "wide"}
    assert copies(on, "drafted") >= copies(on, "accepted") > 30


@pytest.mark.parametrize(
    ("arguments", "drafter", "expected"),
    [
        (("-tp", "2", "--use-replayssm"), {}, {"drafter", "wide"}),
        ((), {"draft_sample_method": "probabilistic"}, {"drafter"}),
    ],
    ids=["two ranks", "probabilistic drafts"],
)
def test_a_tiny_qwen_that_repeats_itself(checkpoint, on_and_off, arguments, drafter, expected):
    def answers(server):
        """Two allowed tokens make long matches, and now and then a wrong copy."""
        # The second text's 38th token is a near tie in stock, 0.03 apart, which a CPU's rounding decides.
        biases = {48: {"7": 100}, 37: {"7": 100, "9": 98}}
        choices = [server.complete([7] * 40, max_tokens=n, logit_bias=bias) for n, bias in biases.items()]
        return [choice["text"] for choice in choices]

    drafter = json.dumps({"method": "mtp", "num_speculative_tokens": 2} | drafter)
    arguments = *COMMON, *model_classes("nvidia"), "--speculative-config", drafter, *arguments
    on, off = on_and_off(checkpoint("bf16"), *arguments, env=ON, score=answers)
    assert on.scores == off.scores
    assert sites(on) == expected and copies(on, "accepted") > 0
    drafted, verified = (
        samples(on.metrics, f"vllm:spec_decode_num_{it}_tokens_total") for it in ("draft", "verified")
    )
    assert drafted == verified != {}
