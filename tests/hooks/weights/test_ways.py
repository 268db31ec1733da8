"""Each way to change weights, against each hook that repacks, merges or copies them. See docs/weights.md.

Every worker starts on dummy weights. It must end with the very results of a fresh start on the new checkpoint.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from hooks.decisions.cases import HOOKS, PROBES
from safetensors.torch import load_file, save_file

from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.checkpoints import write_checkpoint
from radiance_hooks.testing.server import MTP, model_classes
from radiance_hooks.toolkit import obstacles

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}  # for MTP
MOE = {"family": "qwen3_5_moe"}
TRANSFER = ("--weight-transfer-config", '{"backend": "inproc"}')
HOPPER_LAYOUT = {"RADIANCE_HOOKS_CONFIG": str(PROBES), "RADIANCE_HOOK_PACKED_ANYWHERE": "1"}
ODD, ODD_RESULTS = "model.layers.1.mlp.down_proj", {5, 6}  # the places of its MLP among a worker's results

RELOADS = ["reload_from_a_folder", "reload_from_an_iterator", "reload_after_losing_the_weights"]
RELOADS += ["weight_transfer", "one_plain_tensor"]
GUARDED = ["reload_in_kernel_format", "load_weights", "load_state_dict", "save_sharded_state"]
WRITES = ["write_into_state_dict", "write_into_data", "replace_data"]  # the last takes the storage for good
ALL = (*RELOADS, *GUARDED, *WRITES)
ODD_RELOADS = ("reload_odd_from_a_folder", "reload_odd_from_a_list", "reload_odd_from_an_iterator")


def without(ways, *left_out):
    return tuple(way for way in ways if way not in left_out)


class Setup(NamedTuple):
    weights: str
    hooks: tuple[str, ...]  # the first gives the refusals
    ways: tuple[str, ...] = ALL
    refused: tuple[str, ...] = ()
    options: dict = {}  # noqa: RUF012
    arguments: tuple[str, ...] = TRANSFER
    environment: dict = {}  # noqa: RUF012


FP8 = without(ALL, "load_weights")  # vLLM transposes these weights, so that fails without the hooks too
REPACKED = ("tensorize", *ALL), (*GUARDED, "tensorize")
SETUPS = {
    "bf16": Setup("bf16", ("gdn_merge", "moe_block"), options=MOE),
    "nvfp4": Setup("nvfp4_all", ("w4a16", "gdn_merge"), *REPACKED),
    "packed": Setup(
        "bf16",
        ("packed_bf16",),
        (*ODD_RELOADS, *without(ALL, "weight_transfer"), "tensorize"),
        (*GUARDED[:3], "write_into_state_dict", "tensorize", *ODD_RELOADS[:2]),
        arguments=(),
    ),
    "drafts": Setup(
        "bf16", ("draft_head",), without(ALL, *WRITES[1:]), options=FOUR_LAYERS, arguments=(*TRANSFER, *MTP)
    ),
    "fp8": Setup(
        "fp8", ("fp8_gemm", "gdn_merge", "moe_block"), FP8, options=MOE | {"quantise_experts": True}
    ),
    "block_fp8": Setup("qwen_fp8", ("fp8_gemm", "gdn_merge")),
    "int4": Setup("awq", ("w4a16", "gdn_merge", "moe_block"), *REPACKED, options=MOE),
    "nvfp4_experts": Setup("nvfp4_experts", ("w4a16", "moe_block"), *REPACKED, options=MOE),
    "mxfp4": Setup(
        "mxfp4", ("mxfp4_w4a8",), (ODD_RELOADS[0], *REPACKED[0]), REPACKED[1], environment=HOPPER_LAYOUT
    ),
}
QUICK = ("nvfp4-direct", "packed-direct")
RUNS = [f"{name}-{mode}" for name in SETUPS for mode in ("direct", "layerwise")]
RUNS.remove("packed-layerwise")  # the hook asks for a reload by layers in any case
BESIDE_STOCK = [run for run in RUNS if "save_sharded_state" not in SETUPS[run.split("-")[0]].refused]


def make_odd(model, folder):
    """One layer has weights that our layout cannot hold exactly."""
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    if f"{ODD}.weight_scale" in tensors:
        tensors[f"{ODD}.weight_scale"][5, 2] -= 30
    else:
        tensors[f"{ODD}.weight"][:, ::2] = 0
    save_file(tensors, shutil.copytree(model, folder) / "model.safetensors")
    return folder


def case_for(model, hooks, arguments=(), environment=()):
    switches = {f"RADIANCE_HOOK_{hook.upper()}": "1" for hook in hooks}
    return {
        "arguments": ["--model", str(model), "--enforce-eager", *model_classes("nvidia"), *arguments],
        "environment": switches | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | dict(environment),
    }


def cases_for(run, folder):
    """A fresh start unless an earlier run has had it, and a start on dummy weights, with and without the hooks."""
    name, mode = run.split("-")
    setup, home, cases = SETUPS[name], folder / name, {}
    places = {key: str(home / key) for key in ("new", "old", "odd", "loaded", "scratch")}
    environment = setup.environment | {"VLLM_RELOAD_MODE": "auto" if mode == "direct" else mode}
    environment["RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS"] = "1"  # so that two tokens go through vLLM's router
    if not home.exists():
        for seed, key in enumerate(("new", "old")):
            write_checkpoint(home / key, setup.weights, seed=seed, **TWO_LAYERS | setup.options)
        (home / "scratch").mkdir()
        if ODD_RELOADS[0] in setup.ways:
            make_odd(home / "new", home / "odd")
        cases[name] = case_for(home / "new", setup.hooks, setup.arguments, environment) | places
    arguments = *setup.arguments, "--load-format", "dummy"
    cases[run] = case_for(home / "old", setup.hooks, arguments, environment) | places | {"ways": setup.ways}
    if run in BESIDE_STOCK:
        ways = ("save_sharded_state",) if setup.refused else setup.ways  # the others write our layout
        cases[f"{run} in stock"] = (
            case_for(home / "old", (), arguments, environment) | places | {"ways": ways}
        )
    return cases


def run_cases(cases, folder):
    (folder / "cases.json").write_text(json.dumps(list(cases.values())))
    environment = cpu_environment()
    path = filter(None, [str(Path(__file__).parents[2]), environment.get("PYTHONPATH")])
    command = [sys.executable, Path(__file__).with_name("ways.py"), folder / "cases.json"]
    environment["PYTHONPATH"] = os.pathsep.join(path)
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert child.returncode == 0, child.stderr

    def result_of(name):
        stem = folder / str(list(cases).index(name))
        result = json.loads(stem.with_suffix(".json").read_text())
        assert "error" not in result, result["error"]
        events = [json.loads(line) for line in stem.with_suffix(".jsonl").read_text().splitlines()]
        assert not [event for event in events if event["event"] == "hook.failed"]
        return result["calls"] | {"events": events}

    return result_of


@pytest.fixture(scope="module")
def result_of(request, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("ways"), {}
    items = (item for item in request.session.items if "result_of" in item.fixturenames)
    for run in dict.fromkeys(item.callspec.params["run"] for item in items if item.path == request.path):
        cases |= cases_for(run, folder)
    return run_cases(cases, folder)


def case(run, *others):
    return pytest.param(run, *others, marks=[] if run in QUICK else [pytest.mark.matrix])


def name_of(run):
    return run.split("-")[0]


def applied(result):
    events = (event for event in result["events"] if event["event"] == "hook.applied" and "layers" in event)
    return [(event["hook"], event["target"], event["model"], event["layers"]) for event in events]


def differing(one, other):
    return {at for at, digest in enumerate(one["results"]) if digest != other["results"][at]}


def reasons(result, hook):
    return " ".join(event.get("reason") or "" for event in result["events"] if event.get("hook") == hook)


@pytest.mark.parametrize("run", [case(run) for run in RUNS])
def test_dummy_weights_get_the_hooks_of_a_fresh_start(result_of, run):
    dummy, fresh = result_of(run), result_of(name_of(run))
    assert dummy["layers"] == fresh["layers"]
    assert applied(dummy) == applied(fresh)
    assert set(SETUPS[name_of(run)].hooks) <= set(dummy["fired"])
    assert "check at load" not in json.dumps(dummy["events"])


@pytest.mark.parametrize(
    ("run", "way"),
    [
        case(run, way)
        for run in RUNS
        for way in SETUPS[name_of(run)].ways
        if way in SETUPS[name_of(run)].refused or way not in ODD_RELOADS
    ],
)
def test_a_way_arrives_at_a_fresh_starts_results_or_is_refused_untouched(result_of, run, way):
    setup, found = SETUPS[name_of(run)], result_of(run)["ways"][way]
    if way in setup.refused:
        assert found["refusal"].startswith(setup.hooks[0]) and found["unchanged"]
        return
    assert "refusal" not in found
    missed_by_stock = set()
    if (
        run == "fp8-layerwise"
    ):  # after such a reload, vLLM's own FP8 experts no longer read their scales' parameters
        stock = result_of(f"{run} in stock")["ways"]
        missed_by_stock = differing(stock[way], stock["reload_from_a_folder"])
    assert differing(found, result_of(name_of(run))) <= missed_by_stock


@pytest.mark.parametrize("run", [case(run) for run in BESIDE_STOCK])
def test_a_saved_model_is_stocks_to_the_byte(result_of, run):
    stock = result_of(f"{run} in stock")
    assert not applied(stock) and result_of(run)["saved"] == stock["saved"]


@pytest.mark.parametrize("run", [case("packed-direct")])
def test_an_iterator_that_cannot_be_packed_leaves_one_layer_behind_and_says_so(result_of, run):
    """The ways that come after it show that the worker still takes other weights."""
    found = result_of(run)["ways"]["reload_odd_from_an_iterator"]
    assert f"cannot reload {ODD}" in found["refusal"] and "earlier weights: 1." in found["refusal"]
    assert differing(found, result_of("packed")) == ODD_RESULTS


@pytest.mark.parametrize("run", [case("mxfp4-direct"), case("mxfp4-layerwise")])
def test_a_reload_rounds_an_mxfp4_block_that_does_not_fold_and_says_so(result_of, run):
    found = result_of(run)["ways"]["reload_odd_from_a_folder"]
    assert "refusal" not in found and f"has rounded {ODD}" in reasons(result_of(run), "mxfp4_w4a8")
    assert differing(found, result_of("mxfp4")) <= ODD_RESULTS


@pytest.mark.matrix
def test_dummy_weights_pass_every_hooks_check_at_load(tmp_path):
    hooks = (*HOOKS, "moe_block", "w4a16", "prefill_graphs")
    models = [("static_fp8", "bfloat16"), ("block_fp8", "float16"), ("nvfp4_mixed", "float16")]
    models += [("gptq", "float16"), ("mxfp4", "float16"), ("bf16", "float16")]
    cases = {}
    for weights, dtype in models:
        options = TWO_LAYERS | MOE | {"quantise_experts": weights == "block_fp8"}
        model = write_checkpoint(tmp_path / weights, weights, **options)
        for load_format in "auto", "dummy":
            arguments = "--dtype", dtype, "--load-format", load_format
            cases[weights, load_format] = case_for(model, hooks, arguments)
    result_of = run_cases(cases, tmp_path)
    for weights, _ in models:
        fresh, dummy = result_of((weights, "auto")), result_of((weights, "dummy"))
        assert "check at load" not in json.dumps(dummy["events"]), weights
        assert applied(fresh) and (applied(dummy), dummy["layers"]) == (applied(fresh), fresh["layers"]), (
            weights
        )


@pytest.mark.matrix
def test_layouts_stay_vllms_where_others_get_the_weights_as_they_are_stored(tmp_path):
    """Model sharing would listen on every address, so nothing is exported here."""
    situations = {
        "vllm preload": ((), {"imports": "vllm.preload.daemon"}),
        "model sharing": (("--model-share-config", '{"export": false}'), {}),
    }
    formats = {"gdn_merge": "bf16", "packed_bf16": "bf16", "w4a16": "awq", "mxfp4_w4a8": "mxfp4"}
    cases = {}
    for hook, weights in formats.items():
        model = write_checkpoint(tmp_path / hook, weights, **TWO_LAYERS)
        for words, (arguments, more) in situations.items():
            cases[hook, words] = case_for(model, [hook], arguments) | more
    kept = "--sleep-preserve-parameter-names", "*in_proj_ba*"
    cases["gdn_merge", "level 2 sleep"] = case_for(tmp_path / "gdn_merge", ["gdn_merge"], kept)
    result_of = run_cases(cases, tmp_path)
    for hook, words in cases:
        result = result_of((hook, words))
        assert words in reasons(result, hook)
        assert hook not in [name for name, *_ in applied(result)]


@pytest.mark.parametrize(
    ("load_format", "is_elastic", "words"),
    [("ipc_cache", False, "share"), ("modelexpress", False, "share"), ("auto", True, "elastic")],
)
def test_so_they_do_in_setups_that_the_cpu_platform_cannot_start(load_format, is_elastic, words):
    def reason(load_format, is_elastic):
        config = SimpleNamespace(
            load_config=SimpleNamespace(load_format=load_format),
            parallel_config=SimpleNamespace(enable_elastic_ep=is_elastic),
        )
        return obstacles.shared_weights(SimpleNamespace(vllm_config=config))

    assert words in reason(load_format, is_elastic) and reason("auto", False) is None
