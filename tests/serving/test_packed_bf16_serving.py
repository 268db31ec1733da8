"""`packed_bf16` in real servers. The weights are stock's, so only the order of each sum may differ."""

import statistics

import pytest
from safetensors.torch import load_file, save_file

from radiance_hooks.testing.checkpoints import WIDE_HEADS, write_checkpoint
from radiance_hooks.testing.server import MTP, ServerError, logprob_gaps, model_classes

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix

HOOK = "packed_bf16"
NVIDIA = ("--enforce-eager", *model_classes("nvidia"))
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
ON = {"RADIANCE_HOOK_PACKED_BF16": "1", "RADIANCE_HOOK_GDN_MERGE": "1"} | DEV_MODE
STORY = (
    "The capital of France is Paris, which lies on the river Seine. Each year many people travel there to see its "
    "museums, and most of them come by train, because the city is only a few hours away from London and Brussels. "
    "The best known of these museums is"
)
PRUNED = "model.layers.1.mlp.down_proj"


def sites(run, hook=HOOK, rank=0):
    return {event.get("site") for event in run.events("hook.fired", hook=hook, rank=rank)}


def agree(one, other):
    """Far closer than FP8 activations allow."""
    gaps = logprob_gaps(one.scores, other.scores)
    print(f"{len(gaps)} log-probabilities: mean gap {statistics.mean(gaps):.4f}, largest {max(gaps):.3f}")
    return len(gaps) > 60 and statistics.mean(gaps) < 0.04 and max(gaps) < 0.25


@pytest.fixture
def bf16(tmp_path_factory):
    def write(pruned=False, **options):
        """Half of a `pruned` layer's weights are zero, which is too many exceptions."""
        model = write_checkpoint(tmp_path_factory.mktemp("bf16"), **options)
        tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
        if options.get("tie_word_embeddings"):
            # This gives it an untied head's spread. Otherwise logits pass 64, where one step of BF16 is 0.5.
            tensors["model.embed_tokens.weight"] /= 4
        if pruned:
            tensors[f"{PRUNED}.weight"][:, ::2] = 0
        save_file(tensors, model / "model.safetensors")
        return model

    return write


def reload(server, model):
    server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}})
    server.post("/reset_prefix_cache")


def test_a_tied_model_agrees_with_stock_after_a_reload_and_saves_the_same_file(bf16, server, run, tmp_path):
    model, other = (bf16(pruned=True, seed=seed, tie_word_embeddings=True) for seed in (0, 1))

    def save(server, name):
        (tmp_path / name).mkdir()
        server.post("/collective_rpc", {"method": "save_sharded_state", "args": [str(tmp_path / name)]})

    on, off = run(
        server(other, *NVIDIA, env=ON, first=lambda server: (reload(server, model), save(server, "on"))),
        server(model, *NVIDIA, hooks=False, env=DEV_MODE, first=lambda server: save(server, "off")),
    )
    [ours], [stock] = ((tmp_path / name).iterdir() for name in ("on", "off"))
    assert ours.read_bytes() == stock.read_bytes()
    assert sites(on) == {"linear", "head", "embedding"}
    assert sites(on, "gdn_merge") == {"16-bit beside packed BF16"}
    assert [event["layers"] for event in on.events("hook.applied", hook=HOOK, verb="post_load")] == [15, 1]
    assert f"{PRUNED} stays plain" in on.reasons(HOOK)
    assert agree(on, off)


@matrix
def test_a_reload_that_does_not_fit_names_the_layer_and_leaves_the_server_as_it_was(bf16, server):
    with server(bf16(), *NVIDIA, env=ON) as running:
        before = running.complete("Hello", max_tokens=1, logprobs=5)["logprobs"]
        with pytest.raises(ServerError, match=f"packed_bf16 cannot reload {PRUNED}.* Nothing has changed"):
            reload(running, bf16(pruned=True, seed=1))
        running.post("/reset_prefix_cache")
        assert running.complete("Hello", max_tokens=1, logprobs=5)["logprobs"] == before


@matrix
@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        pytest.param(
            {"tie_word_embeddings": True}, (*NVIDIA, "-tp", "2"), {"head", "embedding"}, id="tied-tp2"
        ),
        pytest.param({"multimodal": True}, (*NVIDIA, *MTP, "--language-model-only"), set(), id="mtp"),
        pytest.param(
            {"tie_word_embeddings": True}, model_classes("generic"), {"head", "embedding"}, id="compiled"
        ),
    ],
)
def test_other_servers_agree_with_stock(bf16, on_and_off, options, arguments, expected):
    on, off = on_and_off(bf16(**options), *arguments, env=ON | {"RADIANCE_HOOK_DRAFT_HEAD": "1"})
    for rank in range(2 if "-tp" in arguments else 1):
        assert sites(on, rank=rank) == {"linear", *expected}
    if MTP[0] in arguments:
        assert on.events("hook.applied", hook=HOOK, model="draft") and sites(on, "draft_head")
    assert agree(on, off)


def errors_against_float32(model, tokens, scores):
    """Of each log-probability that a server gave for the prompt's tokens and its own."""
    import torch
    from transformers import AutoModelForCausalLM

    made = [int(token.removeprefix("token_id:")) for token in scores["tokens"]]
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(
            torch.tensor([tokens + made])
        )
    rows = exact.logits[0].log_softmax(-1)
    return [
        abs(logprob - float(rows[at, int(token.removeprefix("token_id:"))]))
        for at, position in enumerate(scores["prompt"] + scores["decode"])
        for token, logprob in position.items()
    ]


@matrix
def test_smollm2_agrees_with_stock(server, run):
    """Its logits reach 29, where one step of BF16 is 0.125, so each server is held to float32.

    The interpreter decodes all 135 million weights in every step, so most of the scores are those of a prompt.
    """
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    common = model, "--enforce-eager", "--max-num-batched-tokens", "64", "--max-num-seqs", "1"
    prompt = AutoTokenizer.from_pretrained(model).encode(STORY)

    def score(server):
        options = {"logprobs": 20, "prompt_logprobs": 20, "return_tokens_as_token_ids": True}
        choice = server.complete(prompt, max_tokens=3, **options)
        given = [{token: it["logprob"] for token, it in row.items()} for row in choice["prompt_logprobs"][1:]]
        return {
            "prompt": given,
            "decode": choice["logprobs"]["top_logprobs"],
            "tokens": choice["logprobs"]["tokens"],
        }

    on, off = run(
        server(*common, env=ON, score=score, timeout=3600),
        server(*common, hooks=False, score=score, timeout=3600),
    )
    assert sites(on) == {"linear", "head", "embedding"}
    assert "stays plain" not in on.reasons(HOOK)
    assert on.scores["tokens"] == off.scores["tokens"]
    ours, stock = (errors_against_float32(model, prompt, arm.scores) for arm in (on, off))
    print(
        f"{len(ours)} scores. Mean and largest error:", *((statistics.mean(e), max(e)) for e in (ours, stock))
    )
    assert len(ours) > 1000
    assert statistics.mean(ours) <= statistics.mean(stock)


@pytest.mark.gpu
def test_graphs_and_a_deep_sleep_on_the_card(bf16, server, run):
    model = bf16(**WIDE_HEADS)

    def sleep_and_wake(server):
        server.post("/sleep?level=2")
        server.post("/wake_up")
        reload(server, model)

    on, off = run(
        server(model, "--enable-sleep-mode", env=ON, gpu=True, first=sleep_and_wake),
        server(model, hooks=False, gpu=True),
    )
    assert sites(on) == {"linear", "head"}
    assert agree(on, off)
