"""`fused_sampler` against stock in real servers. Off a card, vLLM's top-k keeps ties, so the head is float32."""

import pytest

from radiance_hooks.testing.server import MTP, model_classes

pytestmark = [pytest.mark.server, pytest.mark.matrix]
COMMON = "--enforce-eager", "--hf-overrides", '{"head_dtype": "float32"}'
ON = {"RADIANCE_HOOK_FUSED_SAMPLER": "1"}
QWEN = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
REQUESTS = [
    QWEN | {"logprobs": 2},
    QWEN | {"logit_bias": {"198": -100}, "min_p": 0.1},
    QWEN | {"allowed_token_ids": list(range(100, 200))},
    QWEN | {"structured_outputs": {"regex": "[0-9]{12}"}, "ignore_eos": False},
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 0.8, "top_p": 0.9},
]


def answers(server):
    prompt = "Once upon a time"
    choices = [server.complete(prompt, max_tokens=6, seed=seed, **each) for seed, each in enumerate(REQUESTS)]
    return [(choice["text"], choice["logprobs"]) for choice in choices]


def sites(run, **fields):
    return {event["site"] for event in run.events("hook.fired", hook="fused_sampler", **fields)}


def test_smollm2_gives_stocks_text(on_and_off):
    from huggingface_hub import snapshot_download

    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    on, off = on_and_off(model, *COMMON, env=ON, score=answers)
    print([text for text, _ in on.scores])
    assert on.scores == off.scores and on.scores[3][0].isdecimal()
    assert sites(on) == {"sampler", "sample", "sample_processed", "stock"}


def test_two_ranks_with_drafts(checkpoint, on_and_off):
    arguments = *COMMON, *model_classes("nvidia"), *MTP, "-tp", "2"
    on, off = on_and_off(checkpoint("bf16"), *arguments, env=ON, score=answers)
    assert on.scores == off.scores
    assert sites(on, rank=0) == sites(on, rank=1) >= {"verify", "verify_processed", "stock"}
