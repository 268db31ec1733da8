"""`radiance-hooks check`. tests/serving/test_verdict.py compares it with a real server on the CPU platform."""

import json

import pytest
from cli.dry_runs import predict_all
from toy_project import ROOT, Project
from typer.testing import CliRunner

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.cli.main import app
from radiance_hooks.dry_run import cards, measured, process
from radiance_hooks.engine import config
from radiance_hooks.engine.overview import SUPPORTING
from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.testing.releases import release_path

matrix = pytest.mark.matrix
GOOD = '{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}'
WITH_MTP = "27b-block-fp8 --spec-method mtp --spec-tokens 3"
WIDE = f"{WITH_MTP} --use-replayssm --max-num-seqs 64"
WITH_DFLASH = (
    "27b-block-fp8-dflash2 --spec-method dflash --spec-tokens 3 --spec-model 27b-block-fp8-dflash2/drafter"
)


def check(project, *arguments, **options):
    return project.cli("check", *arguments, RADIANCE_HOOKS_CONFIG=None, **options)


def predict(project, model, card, *arguments, advises=False, **environment):
    options = "--card", card, "--json", "--advice" if advises else "--no-advice"
    return read(json.loads(check(project, model, *options, "--", *arguments, **environment).stdout))


def read(found):
    assert "error" not in found, found["error"]
    assert {hook["name"]: hook["failures"] for hook in found["hooks"]} == {
        n: [] for n in config.load({}).hooks
    }
    assert all(bool(hook["reason"]) != hook["fires"] for hook in found["hooks"])
    layers = {h["name"]: h["layers"] for h in found["hooks"] if h["fires"] and h["name"] not in SUPPORTING}
    return found, layers, {hook["name"]: hook["reason"] for hook in found["hooks"]}


@pytest.fixture(scope="module")
def dry_runs(request, tmp_path_factory):
    """One process predicts the `line` of every selected test on an H100."""
    tests = (item for item in request.session.items if "on_an_h100" in item.fixturenames)
    lines = list(dict.fromkeys(test.callspec.params["line"] for test in tests))
    return predict_all(Project(tmp_path_factory.mktemp("h100")), "h100", lines)


@pytest.fixture
def on_an_h100(dry_runs, line):
    return read(dry_runs[line])


def cut_down(project, preset):
    (folder := project.folder / "the model").mkdir()
    PRESETS[preset].write(folder, layers=4)
    return folder


def test_qwens_fp8_with_drafts_on_an_h100(project):
    """The 27B has 48 GDN and 16 attention layers, and its drafter one more of the latter. Each has four FP8 linears."""
    found, layers, reasons = predict(
        project, "27b-block-fp8-mtp", "H100", advises=True, RADIANCE_REQUIRE="fp8_gemm"
    )
    expected = {
        "bf16_gemm": 2,  # the head, and the drafter's `fc`
        "gdn_decode": 48,
        "gdn_merge": 48,
        "attn_quant": 17,
        "fp8_gemm": 4 * 65,
        "fused_quant": 65 + 48,
    }
    of_the_whole = "draft_head", "draft_lookup", "fused_sampler", "lean_step", "prefill_graphs"
    assert layers == expected | dict.fromkeys(of_the_whole)
    assert reasons["moe_block"] == "the model has no experts" and "INT4" in reasons["w4a16"]
    assert "weight files" in reasons["csf_scales"]
    assert found["measured"]["model"] == "Qwen3.5-27B, Qwen's FP8, MTP"
    assert found["measured"]["differs"] == ["it has ReplaySSM on, and yours has ReplaySSM off"]
    assert not any("speculative" in advice["flag"] for advice in found["advice"])
    assert "a state for every draft" in {a["flag"]: a["why"] for a in found["advice"]}["--use-replayssm"]
    assert not project.log.exists()


def test_seeding_leaves_a_card_that_is_present_alone(project):
    """torch's seeding counts the real cards, whose generators a dry run never makes."""
    source = """
        import torch
        from radiance_hooks.dry_run import cards, device

        torch.cuda.random.device_count = lambda: 1
        device.pretend(cards.CARDS["h100"])
        torch.manual_seed(7)
        torch.cuda.manual_seed_all(7)
        assert torch.initial_seed() == 7
    """
    project.run(source, LD_LIBRARY_PATH=process.environment(project.folder)["LD_LIBRARY_PATH"])


@matrix
def test_a_loader_that_a_worker_extension_registers_does_not_run(project):
    """The presets' own would divide by the size of FP8 weights, which are zero in a dry run."""
    (folder := project.folder / "model").mkdir()
    arguments = PRESETS["27b-nvfp4"].write(folder, layers=4)
    assert "radiance_random" in arguments
    assert predict(project, folder, "h100", *arguments)[1]["fp8_gemm"] == 8


@matrix
def test_the_table_says_when_nothing_fires_and_what_to_try(project):
    shown = check(project, cut_down(project, "27b-fp8"), "--card", "r9700").stdout
    assert "No hook will fire" in shown and "measured case" not in shown
    assert "RADIANCE_HOOK_LEAN_STEP=1: it switches lean_step on" in shown
    assert "--speculative-config" not in shown  # draft_head is off on this card


def test_on_another_nvidia_card_it_names_the_hooks_that_a_race_decides(project):
    found, layers, reasons = predict(project, cut_down(project, "27b-autoround"), "a10")
    assert {"w4a16", "fused_quant", "gdn_decode", "lean_step", "fused_sampler"} <= set(layers), reasons
    assert {hook["name"] for hook in found["hooks"] if hook["races"]} == {"w4a16", "gdn_decode", "bf16_gemm"}


@matrix
@pytest.mark.parametrize("card", cards.CARDS)
def test_a_hook_that_is_switched_on_fires_where_the_card_has_our_fp8(project, card):
    _, layers, reasons = predict(project, cut_down(project, "27b-fp8"), card, RADIANCE_HOOK_ATTN_QUANT="1")
    if card in ("a100", "a10", "rtx3090", "mi300x"):
        assert "attn_quant" not in layers
    elif not cards.CARDS[card].amd_architecture:
        assert layers["attn_quant"] == 1
    assert ("lean_step" in layers) == (not cards.CARDS[card].amd_architecture), reasons


@matrix
@pytest.mark.parametrize(
    ("line", "hook", "reason"),
    [
        ("35b-a3b-block-fp8 --enable-lora", "fused_quant", "LoRA"),
        ("35b-a3b-block-fp8 -dp 2 -ep --enable-eplb", "moe_block", "load balancing"),
        ("35b-a3b-block-fp8 -dp 2", "prefill_graphs", "data parallelism"),
        ("35b-a3b-block-fp8 -pp 2 --enable-sleep-mode --port 1", "lean_step", "pipeline parallelism"),
    ],
)
def test_the_servers_arguments_count(on_an_h100, hook, reason):
    _, layers, reasons = on_an_h100
    assert reason in reasons[hook] and layers["fp8_gemm"]


@pytest.mark.parametrize(
    ("line", "fires", "reason"),
    [
        (WIDE, True, None),
        (f"{WITH_MTP} --use-replayssm", True, "no more than 3 drafts: it takes"),
        pytest.param(f"{WITH_MTP} --max-num-seqs 4096", False, "--max-num-seqs above", marks=matrix),
        pytest.param(f"{WIDE} --attention-backend FLASH_ATTN", True, "chosen by name", marks=matrix),
        pytest.param(f"{WITH_MTP} -dp 2", False, "has not been tried", marks=matrix),
        pytest.param(
            f"{WITH_DFLASH} --use-replayssm --max-num-seqs 16 --max-num-batched-tokens 64",
            True,
            "DFlash would serve only 8 requests",
            marks=matrix,
        ),
    ],
)
def test_the_lookup_takes_no_more_than_a_default_may(on_an_h100, fires, reason):
    [hook] = [hook for hook in on_an_h100[0]["hooks"] if hook["name"] == "draft_lookup"]
    said = hook["reason"] or " ".join(hook["left_out"])
    assert hook["fires"] == fires and (reason in said if reason else not said), said


@pytest.mark.parametrize("line", [f"{WIDE} --mamba-cache-dtype float32"])
def test_by_default_wider_steps_do_not_depend_on_our_gdn_kernel(on_an_h100):
    found, layers, _ = on_an_h100
    assert "draft_lookup" in layers and "gdn_decode" not in layers
    assert found["server"]["drafts"] == "7 drafts a step"


@pytest.mark.parametrize(
    ("line", "hooks"),
    [
        ("qwen3-8b-int4", "w4a16 fused_quant bf16_gemm"),
        pytest.param("qwen3-8b-block-fp8", "fp8_gemm fused_quant bf16_gemm", marks=matrix),
        pytest.param("llama-8b-int4", "w4a16 fused_quant bf16_gemm", marks=matrix),
        pytest.param("llama-8b-fp8", "fp8_gemm fused_quant bf16_gemm", marks=matrix),
        ("35b-a3b-block-fp8 -dp 2 -ep", "moe_block lean_step"),
    ],
)
def test_compiled_families_and_replicas_need_no_switch(on_an_h100, hooks):
    _, layers, reasons = on_an_h100
    assert not {hook: reasons[hook] for hook in hooks.split() if hook not in layers}


@matrix
@pytest.mark.parametrize("line", ["35b-a3b-gptq", "122b-a10b-nvfp4"])
def test_4_bit_experts_reach_the_moe_block_through_w4a16(on_an_h100):
    _, layers, _ = on_an_h100
    assert (layers["w4a16"], layers["moe_block"]) == (4, 4 + 4)  # the blocks, and their norms


@matrix
def test_mxfp4_experts_wait_to_be_switched_on(project):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    model = write_checkpoint(project.folder / "model", "mxfp4", family="qwen3_5_moe", quantise_experts=True)
    assert "not measured with MXFP4 experts" in predict(project, model, "h100")[2]["w4a16"]
    assert predict(project, model, "h100", RADIANCE_HOOK_W4A16="1")[1]["w4a16"] == 4


@matrix
@pytest.mark.parametrize(
    ("line", "linears"),
    [("27b-autoround", 16), ("27b-awq", 16), ("27b-gptq", 8), ("27b-nvfp4", 8 + 1), ("27b-nvfp4-all", 16)],
)
def test_w4a16_takes_every_4_bit_linear_of_a_preset(on_an_h100, linears):
    _, layers, _ = on_an_h100
    assert layers["w4a16"] == linears


@matrix
@pytest.mark.parametrize(
    ("line", "hook", "reason"),
    [
        ("27b-autoround --enforce-eager", "w4a16", "only under CUDA graphs"),
        ("27b-autoround --linear-backend humming", "w4a16", "asks for a kernel by name"),
        ("30b-a3b", "packed_bf16", "not measured in this compiled model"),
        ("30b-a3b-block-fp8", "fused_quant", "not measured in this compiled model"),
        ("qwen3-8b-int4 -tp 2", "w4a16", "not measured in this compiled model"),
        ("27b-bf16", "packed_bf16", "cannot be written in place"),
    ],
)
def test_what_is_not_measured_stays_with_stock(on_an_h100, hook, reason):
    _, layers, reasons = on_an_h100
    assert hook not in layers and reason in reasons[hook]


@matrix
@pytest.mark.parametrize(("switch", "packed"), [("auto", None), ("1", 16 + 1)])
def test_nothing_is_packed_by_default(project, switch, packed):
    found, layers, _ = predict(
        project, cut_down(project, "9b-bf16"), "h100", advises=True, RADIANCE_HOOK_PACKED_BF16=switch
    )
    assert layers.get("packed_bf16") == packed
    offers = [advice["why"] for advice in found["advice"] if advice["flag"] == "RADIANCE_HOOK_PACKED_BF16=1"]
    assert ["slow long prefills" in why for why in offers] == [True] * (switch == "auto")
    assert found["measured"] is None


@matrix
def test_the_oldest_release(project):
    old = [release_path(SUPPORTED[0])]
    found, layers, reasons = predict(project, cut_down(project, "27b-fp8"), "h100", path=old)
    assert found["vllm"] == SUPPORTED[0] and "requires vllm>=0.35" in reasons["fp8_gemm"]
    assert layers["fused_quant"]
    arguments = "tiny-bf16", "--card", "h100", "--", "--model-share-config", "{}"
    assert f"vLLM {SUPPORTED[0]} does not accept" in check(project, *arguments, code=2, path=old).stderr


@matrix
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_can_be_checked_in_full(project, preset):
    assert "lean_step" in predict(project, preset, "h100")[1]


@pytest.mark.gpu
@pytest.mark.server
@matrix
@pytest.mark.parametrize("preset", PRESETS)
def test_it_predicts_what_fires_on_the_card(project, preset):
    from benchmarks.preset_server import write_preset
    from radiance_hooks.testing.server import Server

    (folder := project.folder / "model").mkdir()
    arguments = *write_preset(preset, folder, layers=4), "--max-model-len", "2048", "--max-num-seqs", "16"
    arguments += "--kv-cache-memory-bytes", "2G", "--gpu-memory-utilization", "0.02"
    predicted = json.loads(check(project, folder, "--json", "--no-advice", "--", *arguments).stdout)["hooks"]
    with Server(folder, *arguments, gpu=True, small=False, folder=project.folder / "server") as server:
        server.complete([5] * 40, max_tokens=8)
    assert {hook["name"] for hook in predicted if hook["fires"]} == {
        r["hook"] for r in server.events("hook.fired")
    }


@pytest.mark.parametrize(
    ("files", "model", "cause"),
    [
        ({}, "./absent", "there is no folder './absent'"),
        ({}, "", "there is no folder ''"),
        ({"README.md": b""}, "model", "model has no config.json"),
        ({"other.json": GOOD.encode()}, "model/other.json", "is a file"),
        ({"config.json": b""}, "model", "config.json is not JSON"),
        ({"config.json": GOOD[:-1].encode()}, "model/config.json", "line 1 column 62"),
        ({"config.json": GOOD.encode("utf-8-sig")}, "model", "BOM"),
        ({"config.json": GOOD.encode("utf-16")}, "model", "not UTF-8"),
        ({"config.json": b"[]"}, "model", "must hold a JSON object"),
        (
            {"config.json": GOOD.encode(), "hf_quant_config.json": b"{"},
            "model",
            "hf_quant_config.json is not JSON",
        ),
    ],
)
def test_a_missing_or_broken_config_is_named(tmp_path, monkeypatch, files, model, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    for name, content in files.items():
        (tmp_path / "model" / name).write_bytes(content)
    result = CliRunner().invoke(app, ["check", model, "--card", "h100"])
    assert (result.exit_code, result.stdout) == (2, "") and cause in result.stderr


@matrix
@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("{}", (), "does not accept the config of model"),
        (GOOD.replace("LlamaFor", "NoSuchFor").replace('"llama"', '"nosuch"'), (), "nosuch"),
        (GOOD, ("--no-such-flag",), "unrecognized arguments: --no-such-flag"),
    ],
)
def test_what_vllm_refuses_is_passed_on_without_a_traceback(project, content, arguments, cause):
    project.write("model/config.json", content)
    done = check(project, "model", "--card", "h100", "--", *arguments, code=2)
    assert cause in done.stderr and "Traceback" not in done.stderr


@matrix
def test_arguments_for_parts_that_it_does_not_build_are_accepted(project):
    arguments = "--kv-offloading-size", "100000", "-cc", '{"cudagraph_mm_encoder": true}'
    _, layers, _ = predict(project, cut_down(project, "27b-fp8"), "h100", *arguments)
    assert "fp8_gemm" in layers


def test_an_unknown_or_absent_card_and_hooks_that_are_off(project):
    assert "'h200'" in check(project, "27b-fp8", "--card", "gh200", code=2).stderr
    assert "--card: a100" in check(project, "27b-fp8", code=2, CUDA_VISIBLE_DEVICES="").stderr
    assert (
        "RADIANCE_HOOKS=0" in check(project, "27b-fp8", "--card", "h100", code=2, RADIANCE_HOOKS="0").stderr
    )


@pytest.mark.parametrize(
    ("change", "card", "is_quoted", "difference"),
    [
        ({}, "h100", True, None),
        ({"images": "images on"}, "h100", True, "it has text only, and yours has images on"),
        ({}, "h200", True, "yours runs on the NVIDIA H200"),
        ({}, "a100", False, "yours runs on the NVIDIA A100-SXM4-80GB"),
        ({"gpus": "8 GPUs"}, "h100", False, "it has one GPU, and yours has 8 GPUs"),
        ({"size": 10**9}, "h100", False, "yours is much larger"),
        (
            {"experts": "4-bit experts"},
            "h100",
            False,
            "it has block FP8 experts, and yours has 4-bit experts",
        ),
        ({"drafter": "drafts by eagle3"}, "h100", False, "it has no drafter, and yours has drafts by eagle3"),
        ({"off": "moe_block"}, "h100", False, "yours runs without moe_block"),
    ],
)
def test_a_figure_is_quoted_only_where_it_applies(change, card, is_quoted, difference):
    [case] = [case for case in measured.cases() if case["preset"] == "35b-a3b-block-fp8"]
    hooks = [{"name": name, "fires": name != change.get("off")} for name in case["hooks"]]
    found = measured.nearest({"server": case["server"] | change, "hooks": hooks}, cards.CARDS[card])
    assert (found["model"], bool(found["speedups"])) == (case["model"], is_quoted)
    assert found["differs"] == [difference] * bool(difference)


@matrix
@pytest.mark.parametrize("case", measured.cases(), ids=lambda it: it["preset"])
def test_a_measured_deployment_is_quoted_its_own_figures(project, case):
    from benchmarks.serving import DEPLOYMENTS

    found = predict(project, case["preset"], "h100", *DEPLOYMENTS[case["preset"]].arguments)[0]["measured"]
    assert (found["model"], found["differs"]) == (case["model"], [])


def test_images_are_on_unless_told_otherwise_and_stocks_own_flags_are_named(project):
    off = {f"RADIANCE_HOOK_{name}": "0" for name in ("W4A16", "PREFILL_GRAPHS", "PACKED_BF16", "GDN_DECODE")}
    found, layers, _ = predict(project, cut_down(project, "27b-autoround"), "h100", advises=True, **off)
    assert found["server"]["images"] == "images on" and found["warning"] is None and "lean_step" in layers
    assert {advice["flag"] for advice in found["advice"]} > {
        "--language-model-only",
        "--linear-backend=humming",
        "--compilation-config.max_prefill_cudagraph_capture_tokens=4096",
    }


def test_the_manual_names_every_card():
    assert all(f"`{card}`" in (ROOT / "docs" / "check.md").read_text() for card in cards.CARDS)
