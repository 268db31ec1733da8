"""The default head on real models' hidden states. The first run downloads the models."""

import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest

from radiance_hooks.engine import config

pytestmark = pytest.mark.matrix


@pytest.fixture
def quality(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import draft_quality

    return draft_quality


def test_the_default_finds_the_top_token_in_prose_code_and_other_languages(quality):
    options = config.load({}).hooks["draft_head"].options
    label = f"{options['bits']} bits, {options['candidates']} candidates"
    default, listed = quality.measure(quality.MODEL, 512, only=(label, "list")).values()
    foreign = statistics.mean(default[language] for language in quality.public_text.LANGUAGES)
    assert min(default["prose"], default["code"], foreign) >= 0.995, default
    assert listed["zh_CN"] < 0.9, "the measure does not notice a head that lacks a language"


@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "openai-community/gpt2", "EleutherAI/pythia-160m"]
)
def test_the_default_finds_the_top_token_of_models_with_outliers(quality, model):
    options = config.load({}).hooks["draft_head"].options
    label = f"{options['bits']} bits, {options['candidates']} candidates"
    shares = quality.measure(model, 128, only=(label,))[label]
    assert shares["all"] >= 0.99, shares


@pytest.mark.parametrize("model", range(4))
def test_the_candidates_hold_dflash2s_sixteen(quality, model):
    options = config.load({}).hooks["draft_head"].options
    label = f"{options['bits']} bits, {options['candidates']} candidates"
    shares = quality.measure(quality.MODELS[model], 128, only=(label,), top=16)[label]
    assert min(shares.values()) >= 0.99, shares


def test_the_kernels_pick_what_their_twins_pick(quality, device, monkeypatch):
    """On a CPU the measure above runs the twins. This ties it to the kernels, on the same real head."""
    import torch
    import transformers

    from radiance_hooks.hooks.draft_head import head as heads
    from radiance_kernels import reference

    tokenizer = transformers.AutoTokenizer.from_pretrained(quality.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(quality.MODEL, dtype=torch.float32).to(device)
    with torch.inference_mode():
        texts = quality.public_text.texts().values()
        hidden = torch.cat([quality.hidden_states(model, tokenizer, text, 256)[-2:] for text in texts])
        weight = model.lm_head.weight.bfloat16()
        shard = heads.Shard(SimpleNamespace(weight=weight), 0, len(weight))
        head = heads.DraftHead(shard, len(weight), None, heads.Coarse(2, 256))
        tokens = head.top_tokens(hidden)
        monkeypatch.setattr(heads, "kernels", reference)
        assert torch.equal(tokens, head.top_tokens(hidden))
