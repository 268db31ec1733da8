"""SmolLM2-135M-Instruct, rounded to INT4 by compressed-tensors, in a real server beside Transformers."""

import json
import shutil
import statistics

import pytest

pytestmark = [pytest.mark.server, pytest.mark.matrix]

MODEL, PROMPT = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "The capital of France is Paris, and the capital of Italy is",
)
SHORT = ("--max-model-len", "16", "--max-num-batched-tokens", "16", "--max-num-seqs", "1")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The published model, and its copy in groups of 32 with zero points."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    from radiance_hooks.testing import layouts, storing

    published = snapshot_download(
        MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    folder = shutil.copytree(published, tmp_path_factory.mktemp("int4"), dirs_exist_ok=True)
    tensors, described = storing.in_layout(
        load_file(f"{published}/model.safetensors"), layouts.LAYOUTS["awq"]
    )
    described["ignore"].append("lm_head")  # it is tied to the embedding
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": described}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return published, folder


def gaps_to(model, tokenizer, scored):
    import torch

    tokens = tokenizer.encode(PROMPT) + [int(token.rpartition(":")[2]) for token in scored["tokens"]]
    with torch.no_grad():
        rows = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    gaps = [
        abs(float(row[int(token.rpartition(":")[2])]) - value)
        for row, given in zip(rows, scored["prompt"] + scored["decode"], strict=True)
        for token, value in given.items()
    ]
    print(f"{len(gaps)} log-probabilities: mean gap {statistics.mean(gaps):.3f}, largest {max(gaps):.3f}")
    return gaps


def test_log_probabilities_match_transformers_on_the_dequantised_model(folders, server, run):
    import torch
    import transformers
    from stored_weights import expanded

    published, folder = folders
    arguments, env = ("--enforce-eager", "--dtype", "half", *SHORT), {"RADIANCE_HOOK_W4A16": "1"}
    [on] = run(server(folder, *arguments, env=env, score=lambda it: it.logprobs([PROMPT], 2), timeout=1800))
    assert (
        sum(event["layers"] for event in on.events("hook.applied", hook="w4a16", verb="post_load")) == 30 * 4
    )
    assert on.events("hook.fired", hook="w4a16", site="INT4")

    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    model = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    assert statistics.mean(gaps_to(model, tokenizer, on.scores[0])) > 0.15  # the control: unrounded weights
    weights, quantised = expanded(folder)
    assert len(quantised) == 30 * 7
    assert model.load_state_dict(weights, strict=False).missing_keys == ["lm_head.weight"]
    gaps = gaps_to(model, tokenizer, on.scores[0])
    assert statistics.mean(gaps) < 0.05 and max(gaps) < 0.2
