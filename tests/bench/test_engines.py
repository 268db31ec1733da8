"""`radiance-hooks bench` with real engines, on the CPU platform. Its times mean nothing there."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest

from radiance_hooks.bench.job import load_measures
from radiance_hooks.bench.presets import PRESETS, text_config, write_tokenizer
from radiance_hooks.engine.config import load
from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.server import MTP, model_classes

pytestmark = pytest.mark.server
BRIEF = ("--rounds", "1", "--steps", "2", "--together", "2", "--clients", "2")
STEPS = ("--batch", "2", "--prefill", "4")
EAGER = ("--enforce-eager", "--max-model-len", "112", "--block-size", "16", *model_classes("nvidia"))
TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "vocab_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}


def bench(folder, model, *arguments, **variables):
    command = [
        sys.executable,
        "-m",
        "radiance_hooks",
        "bench",
        model,
        "--out",
        folder / "out",
        *BRIEF,
        *STEPS * (not {"--http", "--trace"} & set(arguments)),
        *arguments,
    ]
    return subprocess.run(command, env=cpu_environment() | variables, capture_output=True, text=True)


@pytest.fixture
def shrunk(tmp_path):
    """A preset's folder at a size for the interpreter, and the arguments that load it."""

    def write(preset, http=False, **sizes):
        arguments = PRESETS[preset].write(tmp_path / "model", 4)
        file = tmp_path / "model" / "config.json"
        config = json.loads(file.read_text())
        text = text_config(config)
        text.update(TINY | sizes, max_position_embeddings=512)
        if "rope_parameters" in text:
            text["rope_parameters"]["mrope_section"] = [text["head_dim"] // parts for parts in (16, 32, 32)]
        file.write_text(json.dumps(config))
        if drafter := PRESETS[preset].drafter:
            drafter._replace(width=128, sources=(0, 1), layers=1).write(file.parent / "drafter", text, 1)
        tokenizer = write_tokenizer(file.parent) if http else ["--skip-tokenizer-init"]
        return file.parent, ("--", *tokenizer, *arguments, *EAGER)

    return write


@pytest.fixture
def checkpoint(tmp_path):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    sizes = {key: size for key, size in TINY.items() if key != "vocab_size" and "layer" not in key}
    return write_checkpoint(tmp_path / "model", "bf16", **sizes)


def assert_shared_prefixes_agree(stock, hooks):
    assert stock["shared_prefixes"]["cached_tokens"] == hooks["shared_prefixes"]["cached_tokens"] > 0
    gap = hooks["shared_prefixes"]["logprob_gap"]
    assert 0 < gap["mean"] < 0.15 and gap["largest"] < 0.6
    assert gap["count"] > 8 * 3 * 15  # most of the 20 tokens, in every step of every request


def test_a_presets_weights_stock_against_hooks(tmp_path, shrunk):
    model, arguments = shrunk("27b-fp8")
    on = {"RADIANCE_HOOK_GDN_DECODE": "1", "RADIANCE_HOOK_FUSED_QUANT": "1"}
    (tmp_path / "serve.yaml").write_text("port: 8001\nreasoning-parser: qwen3\n")
    arguments += (
        "--config",
        tmp_path / "serve.yaml",
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
    )
    done = bench(tmp_path, model, "--json", *arguments, **on)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    stock, hooks = report["arms"].values()
    assert (stock["fired"], set(hooks["fired"])) == ([], {"gdn_decode", "fused_quant"})
    assert list(hooks["times"]) == ["decode step, batch 2", "prefill, 4 tokens", *load_measures(2)]
    assert report["complete"] and report["settings"]["prefix_caching"]
    assert_shared_prefixes_agree(stock, hooks)
    assert 0 < hooks["logprob_gap"]["mean"] < 0.15 and hooks["logprob_gap"]["largest"] < 0.6
    assert json.loads((tmp_path / "out" / "report.json").read_text()) == report
    assert (tmp_path / "out" / "report.txt").read_text().rstrip() in done.stderr
    assert (tmp_path / "out" / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "EOFError" not in (tmp_path / "out" / "logs" / "1-hooks.log").read_text()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("preset", "sizes"),
    [
        ("27b-fp8-mtp", {}),
        ("27b-block-fp8-dflash2", {"head_dim": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64}),
        ("27b-block-fp8", {"head_dim": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64}),
    ],
    ids=["drafts", "dflash2", "blocks"],
)
def test_shared_prefixes_with_drafts_and_in_qwens_fp8(tmp_path, shrunk, preset, sizes):
    model, arguments = shrunk(preset, **sizes)
    on = {"RADIANCE_HOOK_GDN_DECODE": "1", "RADIANCE_HOOK_FUSED_QUANT": "1"}
    done = bench(
        tmp_path,
        model,
        "--json",
        "--stock",
        "default",
        "--batch",
        "1",
        "--steps",
        "1",
        "--clients",
        "0",
        *arguments,
        "--max-model-len",
        "320" if "dflash" in preset else "144",  # a drafter keeps a prefix's last block out of the cache
        **on,
    )
    assert done.returncode == 0, done.stderr
    stock, hooks = json.loads(done.stdout)["arms"].values()
    assert "gdn_decode" in hooks["fired"]
    assert_shared_prefixes_agree(stock, hooks)


@pytest.mark.matrix
def test_drafts_under_two_samplings_behind_a_long_context_against_both_stocks(tmp_path, shrunk):
    model, arguments = shrunk("27b-fp8-mtp")
    options = (
        "--json",
        "--clients=0",
        "--context=50",
        "--acceptance=3",
        "--sampling=qwen",
        "--sampling=greedy",
    )
    done = bench(
        tmp_path, model, *options, *arguments, "--max-model-len", "144", RADIANCE_HOOK_GDN_DECODE="1"
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    stock, tuned, hooks = report["arms"].values()
    assert tuned["vllm_arguments"] == report["tuned_stock"]["flags"] == ["--use-replayssm"]
    assert report["settings"]["fixed_acceptance"] == 3
    for arm, name in itertools.product((stock, tuned, hooks), ("qwen", "greedy")):
        time = arm["times"][f"decode step, batch 2, {name}"]
        assert time["tokens_per_step"] == 3
        assert time["tokens_per_second"] == pytest.approx(6e3 / time["median_ms"])
    assert_shared_prefixes_agree(stock, hooks)
    assert hooks["logprob_gap"]["count"] > 4 * (31 + 2 * 15)  # every prompt's tokens, and both steps


@pytest.mark.matrix
def test_chat_completions_with_drafts_from_one_server_at_a_time(tmp_path, shrunk):
    model, arguments = shrunk("27b-fp8-mtp", http=True)
    options = "--json", "--http", "--together=1", "--stock=tuned", *arguments, "--max-model-len", "256"
    done = bench(tmp_path, model, *options, RADIANCE_HOOK_GDN_DECODE="1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    stock, hooks = report["arms"].values()
    assert (stock["fired"], hooks["fired"]) == ([], ["gdn_decode"])
    assert list(hooks["times"]) == list(load_measures(2)) and report["settings"]["fixed_acceptance"] == 2.8
    assert (len(stock["ready_seconds"]), len(hooks["ready_seconds"])) == (2, 1)
    assert 0 < hooks["logprob_gap"]["mean"] < 0.15 and hooks["logprob_gap"]["count"] > 4 * (31 + 2 * 15)
    log = (tmp_path / "out" / "logs" / "0-tuned-stock.log").read_text()
    assert "POST /v1/chat/completions" in log and "num_gpu_blocks_override=" in log
    assert "Starting vLLM server on http://127.0.0.1:" in log


@pytest.mark.matrix
def test_a_checkpoints_server_whose_hooks_stand_down_has_no_figure(tmp_path, checkpoint):
    (checkpoint / "chat_template.jinja").write_text("User: {{ messages[0]['content'] }} Answer:")
    done = bench(tmp_path, checkpoint, "--http", "--", *EAGER)
    assert list(json.loads((tmp_path / "out" / "report.json").read_text())["arms"]) == ["stock"], done.stderr
    assert (done.returncode, done.stdout) == (1, "")
    assert "'hooks' is refused: no hook fired" in done.stderr


@pytest.mark.matrix
def test_a_batch_fits_a_cache_with_one_state_for_each_request(tmp_path, shrunk):
    model, arguments = shrunk("27b-fp8-bf16-gdn")
    options = "--batch", "12", "--clients", "0", *arguments, "--block-size", "128"
    done = bench(tmp_path, model, *options, RADIANCE_HOOK_FUSED_QUANT="1")
    assert done.returncode == 0, done.stderr
    assert "num_gpu_blocks_override=27\n" in (tmp_path / "out" / "logs" / "0-stock.log").read_text()


@pytest.mark.matrix
def test_an_arm_whose_hooks_stand_down_has_no_figure(tmp_path, shrunk):
    model, arguments = shrunk("27b-mxfp4")
    done = bench(tmp_path, model, "--clients", "0", *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert "'hooks' is refused: no hook fired" in done.stderr and "RADIANCE_HOOK_MXFP4_W4A8=1" in done.stderr
    assert list(json.loads((tmp_path / "out" / "report.json").read_text())["arms"]) == ["stock"]


@pytest.mark.matrix
def test_suggest_tries_and_ablates_a_checkpoint_with_drafts_on_two_ranks(tmp_path, checkpoint):
    auto = [hook for hook in load({}).hooks.values() if hook.enabled == "auto"]
    off = {hook.variable: "0" for hook in auto if hook.name != "gdn_decode"}  # each could add an arm
    done = bench(
        tmp_path,
        checkpoint,
        "--suggest",
        "--stock=default",
        "--clients",
        "0",
        "--",
        *EAGER,
        *MTP,
        "-tp",
        "2",
        **off,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    fired = {name: arm["fired"] for name, arm in report["arms"].items()}
    assert fired == {"stock": [], "all auto hooks on": ["gdn_decode"], "without gdn_decode": []}
    assert list(report["shares"]) == ["gdn_decode"]
    assert done.stdout == (tmp_path / "out" / "hooks.toml").read_text() == report["suggestion"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--no-such-flag",), "unrecognized arguments: --no-such-flag"),
        (("--spec-method", "mtp"), "give num_speculative_tokens"),
        (("--help",), "vllm serve --help"),
    ],
)
def test_an_argument_that_cannot_be_used_is_named(tmp_path, arguments, message):
    done = bench(tmp_path, "27b-fp8", "--", *arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.matrix
def test_a_trace_is_replayed_with_and_without_lookup(tmp_path, shrunk):
    model, arguments = shrunk("27b-fp8-mtp")
    turns = (False, range(3, 43)), (True, range(3, 43)), (False, [5]), (True, range(60, 70))
    file = tmp_path / "log.jsonl"
    file.write_text(json.dumps([{"generated": own, "tokens": list(tokens)} for own, tokens in turns]))
    options = "--json", "--stock", "default", "--trace", file
    done = bench(tmp_path, model, *options, *arguments, RADIANCE_HOOK_DRAFT_LOOKUP="1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    stock, hooks = report["arms"].values()
    assert report["trace"] == {"name": "log.jsonl", "answers": 2, "longest": 91}
    assert list(stock["times"]) == list(hooks["times"]) and len(hooks["times"]) == 1
    assert "draft_lookup" in hooks["fired"] and "are modelled" in done.stderr


@pytest.mark.matrix
def test_one_rank_of_two_is_named_beside_every_figure(tmp_path, shrunk):
    model, arguments = shrunk("27b-fp8")
    options = "--stock", "default", "--rank-of", "2", "--clients", "0"
    done = bench(tmp_path, model, *options, *arguments, RADIANCE_HOOK_FUSED_QUANT="1")
    assert done.returncode == 0, done.stderr
    assert "decode step, batch 2, one rank" in done.stdout and "collectives left out" in done.stdout


@pytest.mark.matrix
def test_skewed_routing_is_named_and_refused_for_a_checkpoint(tmp_path, shrunk, checkpoint):
    options = "--stock", "default", "--skewed", "--clients", "0"
    done = bench(tmp_path / "real", checkpoint, *options, "--", *EAGER)
    assert done.returncode == 2 and "--skewed is for random weights" in done.stderr
    shutil.rmtree(checkpoint)
    model, arguments = shrunk("27b-fp8")
    done = bench(tmp_path, model, *options, *arguments, RADIANCE_HOOK_FUSED_QUANT="1")
    assert done.returncode == 0 and "Routing is skewed." in done.stdout, done.stderr
