"""`draft_head` in a real `vllm serve` with MTP, against the same server with stock's head."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from metrics_page import wait_for_metric

from radiance_hooks.testing.releases import release_path
from radiance_hooks.testing.server import Server, ServerError, model_classes

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix

PROBES = Path(__file__).parent / "probes"
PROMPTS = ("The quick brown fox", "def f(x):")
EAGER = ("--enforce-eager",)
NVIDIA = (*EAGER, *model_classes("nvidia"))
OPTION = "RADIANCE_HOOK_DRAFT_HEAD__"
ON = {"RADIANCE_HOOK_DRAFT_HEAD": "1", OPTION + "CANDIDATES": "32", "RADIANCE_REQUIRE": "draft_head"}
WATCHED = {OPTION + "CHECK_EVERY": "1", OPTION + "CHECK_WINDOW": "2"}
LOW_IDS = [token for token in range(160) if token % 8]  # at -tp 2, the second rank's shard starts at 160
EOS = 256


class Drafting(Server):
    def __init__(self, model, folder, *arguments, env=(), speculative=(), **options):
        config = {"method": "mtp", "num_speculative_tokens": 2, **dict(speculative)}
        arguments += (
            "--speculative-config",
            json.dumps(config),
            "--worker-extension-cls",
            "draft_probes.Extension",
        )
        env = {"VLLM_SERVER_DEV_MODE": "1", **dict(env)}
        env["RADIANCE_HOOKS_CONFIG"] = str(PROBES / "hooks.toml")
        options["path"] = [PROBES, *options.get("path", ())]
        super().__init__(model, *arguments, env=env, folder=folder, **options)

    def greedy(self, tokens=8):
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            choices = pool.map(
                lambda text: self.complete(text, max_tokens=tokens, return_token_ids=True), PROMPTS
            )
            return [choice["token_ids"] for choice in choices]

    def accepted_and_drafted(self):
        counter = r"(?m)^vllm:spec_decode_num_{}_tokens_total\S* (\S+)"
        return [
            float(re.search(counter.format(kind), self.get("/metrics"))[1]) for kind in ("accepted", "draft")
        ]

    def ask_workers(self, method, **kwargs):
        return (self.post("/collective_rpc", {"method": method, "kwargs": kwargs}) or {}).get("results")

    def check_drafts(self, listed=None, tokens=4):
        """On every rank, the draft is the argmax of the target's own head over the list."""
        answers = self.ask_workers("probe_heads", tokens=str(tokens))
        logits = np.array(answers[0]["target"])
        assert np.isfinite(logits).all()
        ids = np.arange(logits.shape[1]) if listed is None else np.array([*listed, EOS])
        expected = ids[logits[:, ids].argmax(1)].tolist()
        assert [(answer["top_tokens"], answer["argmax"]) for answer in answers] == [
            (expected, expected)
        ] * len(answers)
        return expected

    def check_against(self, stock, listed=None):
        assert self.greedy() == stock
        accepted, drafted = self.accepted_and_drafted()
        print(f"{accepted:.0f} of {drafted:.0f} drafts were accepted")
        assert 0 < accepted < drafted
        return self.check_drafts(listed)

    def check_reload(self, model, listed=None):
        """Reloads the checkpoint with the rows of its head moved up by one."""
        from safetensors.torch import load_file, save_file

        before, other = self.check_drafts(listed), shutil.copytree(model, self.folder / "other")
        tensors = load_file(model / "model.safetensors")
        name = "lm_head.weight" if "lm_head.weight" in tensors else "model.embed_tokens.weight"
        moved = {key: tensors[key].roll(1, 0) for key in (name, f"{name}_scale") if key in tensors}
        save_file(tensors | moved, other / "model.safetensors")
        self.ask_workers("reload_weights", weights_path=str(other))
        assert self.check_drafts(listed) != before
        assert self.fired(site="refresh")

    def check_watching(self, stock):
        """The server has checked its drafts, and warns only once they are bad. Its output stays the same."""
        assert self.fired(site="self_check", lost=0) and not self.events("draft.top_token_lost")
        self.ask_workers("negate_coarse_copy")
        assert self.greedy(6) == [tokens[:6] for tokens in stock]
        self.ask_workers("negate_coarse_copy")
        [warning] = self.events("draft.top_token_lost")
        assert warning["level"] == "warning" and warning["share"] <= 0.5 and warning["rank"] == 0
        wait_for_metric(self, "radiance_draft_head_agreement", lambda value: value <= 0.5)

    def fired(self, **fields):
        return self.events("hook.fired", hook="draft_head", **fields)


def checkpoint(folder, **options):
    """The layers count for less than in the usual tiny model, so that the drafter is right more often."""
    from safetensors.torch import load_file, save_file

    from radiance_hooks.testing.checkpoints import write_checkpoint

    model = write_checkpoint(folder / "model", **options)
    tensors = load_file(model / "model.safetensors")
    last = (name for name in tensors if re.search(r"(o|out|down)_proj(?!.input_scale)", name))
    damped = {name: 0.3 * tensors[name] for name in last if tensors[name].element_size() > 1}
    save_file(tensors | damped, model / "model.safetensors")
    return model


def stock_output(model, folder, *arguments, **options):
    with Drafting(model, folder / "stock", *arguments, hooks=False, **options) as server:
        return server.greedy()


def list_file(folder, ids=LOW_IDS):
    (folder / "ids.txt").write_text("".join(f"{token}\n" for token in ids))
    return str(folder / "ids.txt")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def auto(dense, tmp_path_factory):
    """A stopped server, and its output, under "auto": that leaves the drafter stock."""
    with Drafting(dense, tmp_path_factory.mktemp("auto"), *NVIDIA) as server:
        return server, server.greedy()


def test_auto_leaves_the_head_stock_and_says_how_to_switch_on(auto):
    server, _ = auto
    [skipped] = server.events("hook.skipped", hook="draft_head", model="draft")
    assert "Set RADIANCE_HOOK_DRAFT_HEAD=1" in skipped["reason"]
    assert not server.fired() and server.events("hook.fired", hook="heads_counted", heads=0)
    assert server.events("hook.summary", hook="draft_head", at="ready", state="skipped")


def test_coarse_then_exact_with_fp8_linears_and_a_reload(dense, auto, tmp_path):
    with Drafting(dense, tmp_path, *NVIDIA, env=ON | WATCHED | {OPTION + "FP8_LINEARS": "1"}) as server:
        assert server.fired(site="top_tokens", mode="coarse", rows=257) and not server.fired(site="logits")
        assert server.fired(site="fp8_linears", linears=5)
        assert server.events("hook.fired", hook="heads_counted", heads=1)
        server.check_against(auto[1])
        assert not server.fired(site="full_head")
        server.check_drafts(tokens=129)
        assert server.fired(site="full_head")
        [answer] = server.ask_workers("probe_heads")
        assert len(answer["fp8"]) == 5 and not answer["target_fp8"]
        server.check_watching(auto[1])
        server.check_reload(dense)


@matrix
@pytest.mark.parametrize("mode", ["coarse", "list+coarse"])
def test_tensor_parallelism(dense, tmp_path, mode, stock_on_two_ranks):
    listed, env = (None, ON) if mode == "coarse" else (LOW_IDS, {"Q38_DRAFT_VOCAB": list_file(tmp_path)})
    speculative = {"draft_sample_method": "probabilistic"} if mode == "list+coarse" else {}
    if mode == "list+coarse":
        env |= ON | {OPTION + "COARSE_LIST": "1", OPTION + "FP8_LINEARS": "1"}
    with Drafting(dense, tmp_path, *NVIDIA, "-tp", "2", env=env | WATCHED, speculative=speculative) as server:
        site = "logits" if speculative else "top_tokens"
        server.check_against(stock_on_two_ranks, listed)
        rows = [server.fired(site=site, mode=mode, rank=rank)[0]["rows"] for rank in (0, 1)]
        assert rows == (
            [71, 70] if listed else [160, 97]
        )  # the full head's shards differ only by its padding
        server.check_watching(stock_on_two_ranks)
        server.check_reload(dense, listed)


@matrix
def test_a_wrong_kernel_on_one_rank_leaves_all_ranks_stock(dense, tmp_path, stock_on_two_ranks):
    env = {"RADIANCE_HOOK_DRAFT_HEAD": "1", "BROKEN_DRAFT_KERNELS": "5% off on the second rank"}
    with Drafting(dense, tmp_path, *NVIDIA, "-tp", "2", env=env) as server:
        assert server.greedy() == stock_on_two_ranks and not server.fired()
    warnings = server.events("hook.skipped", hook="draft_head", level="warning")
    reasons = {warning["rank"]: warning["reason"] for warning in warnings}
    assert "on another rank" in reasons[0] and "coarse_scores disagrees with its torch twin" in reasons[1]
    [summary] = server.events("hook.summary", hook="draft_head", at="ready", rank=1)
    assert summary["state"] == "skipped" and reasons[1] in summary["reason"]
    assert server.events("hook.fired", hook="heads_counted", heads=0, rank=1)  # its memory is free again


@matrix
def test_kernels_that_do_not_import_stop_only_a_required_hook(dense, tmp_path):
    env = {"RADIANCE_HOOK_DRAFT_HEAD": "1", "BROKEN_DRAFT_KERNELS": "import"}
    with Drafting(dense, tmp_path / "optional", *NVIDIA, env=env) as server:
        assert server.complete(PROMPTS[0])["finish_reason"] == "length" and not server.fired()
    [warning] = server.events("hook.skipped", hook="draft_head", level="warning")
    assert "do not import: ModuleNotFoundError" in warning["reason"]
    assert (
        "do not import" in server.events("hook.skipped", hook="fused_sampler", level="warning")[0]["reason"]
    )
    server = Drafting(dense, tmp_path / "required", *NVIDIA, env=env | ON)
    with pytest.raises(ServerError), server:
        pass
    assert server.events("hook.failed", hook="draft_head", reason=warning["reason"])


@pytest.fixture(scope="module")
def stock_on_two_ranks(dense, tmp_path_factory):
    return stock_output(dense, tmp_path_factory.mktemp("two"), *NVIDIA, "-tp", "2")


@matrix
def test_tied_embeddings_and_a_count_that_misses_the_traffic(tmp_path):
    model = checkpoint(tmp_path, tie_word_embeddings=True)
    stock = stock_output(model, tmp_path, *NVIDIA)
    count = max(stock[0][-1], stock[1][-1])  # a tied random model repeats itself: keep one of the two tokens
    env = {"Q38_DRAFT_VOCAB": str(count), OPTION + "WARN_WINDOW": "12"}
    with Drafting(model, tmp_path, *NVIDIA, env=env) as server:
        server.check_against(stock, range(count))
        assert server.fired(site="top_tokens", mode="list", rows=count + 1)
        [warning] = server.events("draft.outside_list")
        assert warning["level"] == "warning" and 0 < warning["coverage"] < 0.9
        wait_for_metric(server, "radiance_draft_list_coverage", lambda value: 0 <= value <= 1)
        server.check_reload(model, range(count))


@matrix
@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        pytest.param({"family": "qwen3_next"}, (), id="compiled-next"),
        pytest.param(
            {"family": "qwen3_5_moe", "multimodal": True}, (*EAGER, *model_classes("amd")), id="amd-moe"
        ),
        pytest.param(None, EAGER, id="qwen4exp"),
    ],
)
def test_other_families(tmp_path, options, arguments):
    from hooks.draft_head.qwen4exp import write_qwen4exp

    model = write_qwen4exp(tmp_path / "model") if options is None else checkpoint(tmp_path, **options)
    stock = stock_output(model, tmp_path, *arguments)
    with Drafting(model, tmp_path, *arguments, env=ON | {OPTION + "FP8_LINEARS": "1"}) as server:
        server.check_against(stock)
        assert server.fired(site="top_tokens", mode="coarse") and server.fired(site="fp8_linears")


@matrix
@pytest.mark.parametrize(
    ("version", "runner", "sampling"),
    [
        ("0.29.0", "0", "greedy"),
        ("0.31.0", "0", "probabilistic"),
        ("0.29.0", "1", "probabilistic"),
    ],
)
def test_older_releases_and_their_older_proposer(tmp_path, version, runner, sampling):
    # Without M-RoPE: stock's older proposer fails on a text-only checkpoint that has it.
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    model = checkpoint(tmp_path, rope_parameters=rope)
    env = {"VLLM_USE_V2_MODEL_RUNNER": runner}
    options = {"path": [release_path(version)], "speculative": {"draft_sample_method": sampling}}
    stock = stock_output(model, tmp_path, *EAGER, env=env, **options)
    listed = LOW_IDS if sampling == "greedy" else None
    env |= {"Q38_DRAFT_VOCAB": list_file(tmp_path), OPTION + "WARN_WINDOW": "12"} if listed else {}
    env |= {
        "RADIANCE_HOOK_DRAFT_HEAD": "1",
        OPTION + "CANDIDATES": "32",
        OPTION + "FP8_LINEARS": "1",
    } | WATCHED
    with Drafting(model, tmp_path, *EAGER, env=env, **options) as server:
        assert f"version {version}" in server.output()
        assert ("Using V2 Model Runner" in server.output()) == (runner == "1")
        server.complete(PROMPTS[0], temperature=int(sampling == "probabilistic"), seed=0)
        assert server.fired(site="top_tokens" if listed else "logits") and server.fired(site="fp8_linears")
        if runner == "1":  # on a CPU the older runner takes no measure
            assert server.events("hook.fired", hook="heads_counted", heads=1)
        server.check_against(stock, listed)
        assert bool(server.events("draft.outside_list")) == bool(listed)
        assert bool(server.fired(site="self_check")) != bool(listed)
        server.check_reload(model, listed)


def with_an_fp8_head(folder):
    """As compressed-tensors stores one, with a scale for each row."""
    from safetensors.torch import load_file, save_file

    from radiance_hooks.testing.quantise import quantise_fp8

    model = checkpoint(folder, weights="fp8")
    tensors, config = load_file(model / "model.safetensors"), json.loads((model / "config.json").read_text())
    tensors |= {
        f"lm_head.{name}": part for name, part in quantise_fp8(tensors["lm_head.weight"].float()).items()
    }
    config["quantization_config"]["ignore"].remove("lm_head")
    config["quantization_config"]["config_groups"]["all"]["targets"].append("re:.*lm_head")
    save_file(tensors, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(config))
    return model


@matrix
@pytest.mark.parametrize(("head", "ranks"), [("nvfp4", 1), ("fp8", 2)])
def test_a_quantised_head_when_switched_on(tmp_path, head, ranks):
    model = with_an_fp8_head(tmp_path) if head == "fp8" else checkpoint(tmp_path, weights="nvfp4_mixed")
    arguments = *NVIDIA, "-tp", str(ranks)
    stock = stock_output(model, tmp_path, *arguments)
    mode = (
        {"VLLM_RELOAD_MODE": "layerwise"} if head == "fp8" else {}
    )  # stock cannot reload that head directly
    with Drafting(model, tmp_path, *arguments, env=ON | WATCHED | mode) as server:
        server.check_against(stock)
        for rank in range(ranks):
            [fired] = server.fired(site="top_tokens", mode="coarse", rank=rank)
            assert fired["rows"] > 0
        assert server.fired(site="self_check", lost=0)
        assert server.ask_workers("head_table") == ["torch.int8"] * ranks
        server.check_reload(model)


@matrix
def test_vllms_own_quantised_copy_of_the_head_is_declined(dense, tmp_path):
    speculative, env = {"draft_lm_head_quantization": "fp8"}, {"Q38_DRAFT_VOCAB": "100"}
    with Drafting(dense, tmp_path, *NVIDIA, env=env, speculative=speculative) as server:
        assert server.complete(PROMPTS[0])["finish_reason"] == "length" and not server.fired()
    [summary] = server.events("hook.summary", hook="draft_head", at="ready")
    assert summary["state"] == "skipped" and "draft_lm_head_quantization" in summary["reason"]


@matrix
def test_a_bad_list_stops_the_start(dense, tmp_path):
    server = Drafting(dense, tmp_path, *NVIDIA, env={"Q38_DRAFT_VOCAB": list_file(tmp_path, [5, 300])})
    with pytest.raises(ServerError), server:
        pass
    assert "ids.txt, line 2: the id 300 is outside the vocabulary, 0 to 256" in server.output()


def departures(server, tokens, temperature=2.0):
    """How far sampled tokens are from the target's own distributions, as standard normal scores.

    Each statistic sums, over the tokens, what was drawn less its expectation in that token's context. The first
    is how often a token is listed; the second is its log-probability.
    """

    def sample(seed):
        parameters = {
            "temperature": temperature,
            "seed": seed,
            "logprobs": 257,
            "return_tokens_as_token_ids": True,
        }
        return server.complete(f"{seed}:", max_tokens=tokens // 4, **parameters)["logprobs"]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(sample, range(4)))
    names = [f"token_id:{token}" for token in range(257)]
    drawn = [names.index(token) for answer in answers for token in answer["tokens"]]
    logs = np.array([[row[name] for name in names] for answer in answers for row in answer["top_logprobs"]])
    chances = np.exp(logs / temperature)
    chances /= chances.sum(1, keepdims=True)
    scores = []
    for feature in (np.isin(np.arange(257), [*LOW_IDS, EOS]) * np.ones_like(logs), logs):
        centred = feature - (chances * feature).sum(1, keepdims=True)
        scores.append(centred[np.arange(len(drawn)), drawn].sum() / np.sqrt((chances * centred**2).sum()))
    print(
        f"{len(drawn)} tokens: z = {scores[0]:.2f} and {scores[1]:.2f}; {server.accepted_and_drafted()} drafts"
    )
    return np.abs(scores)


@matrix
@pytest.mark.parametrize("case", ["verified", "control"])
def test_sampled_output_keeps_the_targets_distribution(dense, tmp_path, case):
    """In the control vLLM accepts every draft unseen, and half the tokens must be enough to show it."""
    env = ON | {"Q38_DRAFT_VOCAB": list_file(tmp_path), OPTION + "COARSE_LIST": "1"}
    speculative = {"draft_sample_method": "probabilistic"}
    if case == "control":
        speculative |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1.0, 1.0]}
    with Drafting(
        dense, tmp_path, *NVIDIA, "--max-logprobs", "257", env=env, speculative=speculative, timeout=1800
    ) as server:
        scores = departures(server, 132 if case == "control" else 264)
        accepted, drafted = server.accepted_and_drafted()
        assert server.fired(site="logits")
    if case == "control":
        assert scores.max() > 3.3
    else:
        assert scores.max() < 3.3 and 0 < accepted < drafted  # by chance, one score in 1,000 is beyond


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", ["greedy", "probabilistic"])
def test_under_cuda_graphs(tmp_path, sampling):
    from radiance_hooks.testing.checkpoints import WIDE_HEADS

    model = checkpoint(tmp_path, **WIDE_HEADS)
    arguments = "--gdn-prefill-backend", "triton", "--no-enable-prefix-caching"
    options = {"gpu": True, "speculative": {"draft_sample_method": sampling}}
    stock = stock_output(model, tmp_path, *arguments, **options)
    env = ON | WATCHED | {OPTION + "FP8_LINEARS": "1"}
    with Drafting(model, tmp_path, *arguments, env=env, **options) as server:
        assert "Capturing" in server.output()
        server.check_against(stock)
        server.check_watching(stock)
        server.check_reload(model)
