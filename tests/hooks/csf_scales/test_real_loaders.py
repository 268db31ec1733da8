"""Both hooks through the real loaders of each vLLM release. One process a release loads every case."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version
from safetensors.torch import load_file, save_file

from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.formats.checkpoint.folder import INDEX
from radiance_hooks.testing import cpu_environment, private_environment
from radiance_hooks.testing.checkpoints import write_checkpoint
from radiance_hooks.testing.fp4local import with_csf, write_fp4local, write_shards
from radiance_hooks.testing.releases import release_path

SCALE = "model.layers.2.mlp.experts.3.up_proj.weight_scale"
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
OURS = {"RADIANCE_HOOK_CSF_SCALES__PREFER_VLLM": "0", "RADIANCE_HOOK_PLE_TABLE__PREFER_VLLM": "0"}
FORMATS = {
    "default": {},
    "threads": {"model_loader_extra_config": {"enable_multithread_load": True}},
    "fastsafetensors": {"load_format": "fastsafetensors"},
    "runai": {"load_format": "runai_streamer"},
}


def tensors_of(folder):
    return {k: v.clone() for file in folder.rglob("*.safetensors") for k, v in load_file(file).items()}


def edited(source, folder, edit):
    tensors = tensors_of(source)
    edit(tensors)
    shutil.copy(source / "config.json", write_shards(folder, tensors, "tensors"))


def without(mark):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if mark in name]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    real = write_fp4local(root / "fp4local")
    write_fp4local(root / "plain", None, "bf16", subfolder="")
    write_fp4local(root / "plain_per_shard", None, "bf16_per_shard", subfolder="")
    write_fp4local(root / "per_shard", "csf_32x2_v1", "nvfp4_per_shard")
    write_fp4local(root / "flat", "csf", "bf16", flat=True)
    mxfp4 = write_checkpoint(root / "mxfp4", "mxfp4")
    write_shards(root / "mxfp4_csf", with_csf(tensors_of(mxfp4), "mxfp4_csf"))
    shutil.copy(mxfp4 / "config.json", root / "mxfp4_csf")

    edited(real, root / "bad_base", lambda tensors: tensors[f"{SCALE}.nvfp4_csf_fixed"][0, 1].fill_(241))
    edited(real, root / "no_partner", without(f"{SCALE}.nvfp4_csf_fixed"))
    edited(real, root / "no_global_scale", without(f"{TABLE}.weight_scale_2"))
    edited(real, root / "no_last_shard", without(f"{TABLE}.shard_3"))
    cut = shutil.copytree(real, root / "truncated") / "tensors/model-00002-of-00003.safetensors"
    os.truncate(cut, cut.stat().st_size - 100)

    # One part has a file to itself, which a filter can drop. That file is in the root, unlike the others.
    edited(real, mixed := root / "mixed", without(part := f"{SCALE}.nvfp4_csf_fixed"))
    save_file({part: tensors_of(real)[part]}, mixed / "part.safetensors")
    index = json.loads((mixed / INDEX).read_text())
    (mixed / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | {part: "part.safetensors"}}))

    repository = root / "hub/models--tests--fp4local"
    shutil.copytree(real, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    return root


def load_all(models, folder, environment, cases):
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("load_with_vllm.py")
    environment |= {"HF_HUB_CACHE": str(models / "hub"), "VLLM_CACHE_ROOT": str(models / "cache")}
    child = subprocess.run(
        [sys.executable, script, folder / "cases.json"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert child.returncode == 0, child.stderr[-6000:]
    return json.loads((folder / "RESULTS.json").read_text())


def case(model, arguments=None, **options):
    backend = {} if "mxfp4" in Path(model).name else {"moe_backend": "emulation"}
    return {"arguments": {"model": str(model), **backend, **(arguments or {})}, **options}


def format_cases(models):
    cases = {name: case(models / "fp4local", arguments, env=OURS) for name, arguments in FORMATS.items()}
    return cases | {"plain": case(models / "plain", hooks=False)}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            v, marks=pytest.mark.server if v in ("0.29.0", "0.31.0", "0.36.0") else pytest.mark.matrix
        )
        for v in SUPPORTED
    ],
)
def release(request):
    return Version(request.param)


@pytest.fixture(scope="module")
def loads(release, models, tmp_path_factory):
    environment = cpu_environment()
    if str(release) != SUPPORTED[-1]:
        entries = str(release_path(str(release))), environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    names = "fp4local per_shard flat mxfp4_csf bad_base no_partner no_global_scale no_last_shard"
    cases = format_cases(models) | {name: case(models / name) for name in names.split()}
    cases |= {name: case(models / name, hooks=False) for name in ("mxfp4", "plain_per_shard")}
    cases |= {
        f"truncated_{name}": case(models / "truncated", arguments) for name, arguments in FORMATS.items()
    }
    cases |= {
        f"mixed_{name}": case(models / "mixed", FORMATS[name], env=OURS) for name in ("default", "runai")
    }
    cases |= {
        "stock": case(models / "fp4local", hooks=False),
        "ordinary": case(models / "mxfp4"),
        "dummy": case(models / "mxfp4", {"load_format": "dummy"}, whole=True),
        "hub": case(models / "fp4local", {"model_weights": "tests/fp4local"} | FORMATS["runai"], env=OURS),
        "hub_default": case("tests/fp4local", env=OURS),
        "filtered": case(models / "mixed", unused=SCALE),
        "too_big": case(models / "fp4local", env=OURS, memory=50_000),
        "too_big_unchecked": case(
            models / "fp4local", env=OURS | {"RADIANCE_HOOK_PLE_TABLE__CHECK_MEMORY": "0"}, memory=50_000
        ),
        "terabytes": case(models / "fp4local", {"hf_overrides": {"ngram_vocab_size_base": 10**11}}, env=OURS),
        "too_big_but_bf16": case(models / "plain", memory=50_000),
    }
    cases["terabytes_pinned"] = cases["terabytes"] | {"pinned": True}
    return load_all(models, tmp_path_factory.mktemp("loads"), environment, cases)


def parameters(load):
    assert "error" not in load, load["traceback"]
    assert not [event for event in load["events"] if event["event"] == "hook.failed"]
    return load["parameters"]


def outcome(load, hook):
    """The last thing that a hook said: the event in which it fired, or its reason for standing down."""
    event = [e for e in load["events"] if e.get("hook") == hook and e.get("site") != "subfolder"][-1]
    return event if event["event"] == "hook.fired" else event["reason"]


@pytest.mark.parametrize("name", [*FORMATS, "mixed_default", "mixed_runai", "hub", "hub_default"])
def test_each_loader_gives_the_plain_twins_parameters(loads, name):
    assert parameters(loads[name]) == parameters(loads["plain"])
    assert outcome(loads[name], "csf_scales")["matrices"] == {"csf": 96}
    assert outcome(loads[name], "ple_table")["shards"] == 4


def test_each_hook_stands_down_where_vllm_decodes(loads, release):
    load, plain = loads["fp4local"], loads["plain"]
    differing = {name for name, digest in parameters(load).items() if digest != parameters(plain).get(name)}
    assert load["lookup"] == plain["lookup"]
    if release >= Version("0.33"):
        assert outcome(load, "ple_table") == "vLLM keeps the NVFP4 table packed"
        assert differing == {f"{TABLE}.{leaf}" for leaf in ("weight", "weight_scale", "weight_scale_2")}
    else:
        assert outcome(load, "ple_table")["shards"] == 4 and not differing
    if release >= Version("0.34"):
        assert outcome(load, "csf_scales") == "vLLM decodes csf itself"
    else:
        assert outcome(load, "csf_scales")["matrices"] == {"csf": 96}
    if release >= Version("0.35"):
        assert parameters(loads["stock"]) == parameters(load)
    else:
        assert "Cannot find any model weights" in loads["stock"]["error"]


def test_forms_that_no_vllm_reads(loads):
    for name, twin in ("flat", "plain"), ("mxfp4_csf", "mxfp4"), ("per_shard", "plain_per_shard"):
        assert parameters(loads[name]) == parameters(loads[twin]), name
    assert parameters(loads["plain"]) != parameters(loads["plain_per_shard"])
    assert outcome(loads["flat"], "csf_scales")["matrices"] == {"csf": 96}
    assert outcome(loads["mxfp4_csf"], "csf_scales")["matrices"]["mxfp4_csf"] > 20
    assert outcome(loads["per_shard"], "ple_table")["shards"] == 4


def test_other_loads_are_left_alone_with_a_reason(loads):
    assert parameters(loads["ordinary"]) == parameters(loads["mxfp4"])
    assert outcome(loads["ordinary"], "csf_scales") == "the checkpoint has no CSF scales"
    assert outcome(loads["ordinary"], "ple_table") == "the checkpoint has no NVFP4 PLE table"
    for hook in "csf_scales", "ple_table":
        assert outcome(loads["dummy"], hook).startswith("load format dummy reads no stream")


def test_half_a_pair_left_by_vllms_filter_is_no_error(loads, release):
    whole = parameters(loads["fp4local"])
    differing = [name for name, digest in parameters(loads["filtered"]).items() if digest != whole[name]]
    assert len(differing) == (release >= Version("0.32"))  # the filter's first release


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("bad_base", f"{SCALE}.nvfp4_csf_fixed", "row 1 has base 241"),
        ("no_partner", f"{SCALE}.nvfp4_csf_exceptions", "its partner"),
        ("no_global_scale", f"{TABLE}.shard_0.weight", "its global scale is missing"),
        ("no_last_shard", f"{TABLE}.shard_2.weight", "a shard is missing"),
        *((f"truncated_{name}", "model.layers.", "truncated") for name in FORMATS),
    ],
)
def test_damage_names_the_tensor_and_the_file(loads, name, tensor, problem):
    error = loads[name]["error"]
    assert error.startswith(f"CheckpointError: {tensor}") and problem in error, loads[name]["traceback"]
    assert "/tensors/model-0000" in error


def test_a_table_that_cannot_fit_is_refused_before_it_is_allocated(loads, release):
    error = loads["too_big"]["error"]
    assert error.startswith(f"MemoryError: {TABLE} cannot fit") and "the test's limit" in error
    assert "initialize_model" in loads["too_big"]["traceback"]
    assert "of host memory, which has" in loads["terabytes"]["error"]
    if release >= Version("0.36"):  # which pins the exact size
        assert "expands to 23841.9 GiB. That needs 1 x 23841.9 GiB" in loads["terabytes_pinned"]["error"]
    for name in "too_big_unchecked", "too_big_but_bf16":
        assert parameters(loads[name]) == parameters(loads["plain"])


@pytest.mark.gpu
def test_each_loader_on_a_card(models, tmp_path):
    loads = load_all(models, tmp_path, private_environment(), format_cases(models))
    for name in FORMATS:
        assert parameters(loads[name]) == parameters(loads["plain"]), name
        assert {outcome(loads[name], hook)["device"] for hook in ("csf_scales", "ple_table")} == {"cuda:0"}
