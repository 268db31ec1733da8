"""The test ground itself: stock vLLM on the CPU platform, on tiny checkpoints with quantised experts or in 4 bits."""

import statistics

import pytest

from radiance_hooks.testing.server import MTP, PROMPTS, model_classes

pytestmark = pytest.mark.server
EAGER = ("--enforce-eager", *model_classes("nvidia"))
TP2 = ("-tp", "2")
MOE, VISION = {"family": "qwen3_5_moe", "quantise_experts": True}, {"multimodal": True}


def reference_model(folder):
    """Transformers in float32, on the weights that the checkpoint's codes and scales stand for."""
    import torch
    import transformers
    from stored_weights import expanded

    weights, quantised = expanded(folder)
    assert sum(name.endswith(("experts.0.up_proj", "mlp.up_proj")) for name in quantised) >= 4
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.requires_grad_(False)


def gaps_to(model, folder, scores):
    import torch
    import transformers

    tokenizer, gaps = transformers.PreTrainedTokenizerFast.from_pretrained(folder), []
    for prompt, scored in zip(PROMPTS, scores, strict=True):
        tokens = tokenizer.encode(prompt) + [int(token.rpartition(":")[2]) for token in scored["tokens"]]
        rows = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
        for row, given in zip(rows, scored["prompt"] + scored["decode"], strict=True):
            gaps += [abs(float(row[int(token.rpartition(":")[2])]) - value) for token, value in given.items()]
    print(f"{len(gaps)} log-probabilities: mean gap {statistics.mean(gaps):.3f}, largest {max(gaps):.3f}")
    return gaps


def further(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("weights", "options", "arguments"),
    [
        ("qwen_fp8", MOE, EAGER),
        further("qwen_fp8", MOE | VISION, (*EAGER, *MTP, *TP2)),
        further("fp8", MOE | {"quantise_mtp": True, "quantise_ba": False}, (*EAGER, *MTP, *TP2)),
        further("block_fp8", MOE | {"family": "qwen3_next"}, ("--enforce-eager", *MTP, *TP2)),
        further("qwen_fp8", MOE | {"family": "qwen3_moe"}, ()),
        further("gptq", MOE | VISION, (*EAGER, *TP2)),
        further("awq", VISION, (*EAGER, *TP2)),
        further("autoround", MOE | VISION, (*EAGER, *MTP)),
        further("nvfp4_experts", MOE | VISION, EAGER),
        further("nvfp4_mixed", MOE | VISION, (*EAGER, *MTP, *TP2)),
    ],
    ids=[
        "qwen",
        "two-ranks",
        "per-channel",
        "next",
        "compiled",
        "gptq",
        "awq",
        "autoround",
        "nvfp4",
        "mixed",
    ],
)
def test_stock_agrees_with_transformers(checkpoint, server, run, weights, options, arguments):
    folder = checkpoint(weights, **options)
    text_only = ["--language-model-only"] * ("multimodal" in options)
    [stock] = run(server(folder, *arguments, *text_only, hooks=False))
    model = reference_model(folder)
    gaps = gaps_to(model, folder, stock.scores)
    assert statistics.mean(gaps) < 0.15 and max(gaps) < 0.6
    for (
        name,
        weight,
    ) in model.named_parameters():  # the control: each expert, or row, gets its neighbour's output
        if name.endswith(("experts.down_proj", "mlp.down_proj.weight")):
            weight.copy_(weight.roll(1, 0))
    assert statistics.mean(gaps_to(model, folder, stock.scores)) > 0.3
