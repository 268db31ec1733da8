"""`radiance-hooks checkpoint`, as a user runs it."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from radiance_hooks.cli.checkpoint import app
from radiance_hooks.formats.checkpoint.folder import INDEX
from radiance_hooks.testing.fp4local import nvfp4_table, random_scales, random_table, with_csf, write_shards

EXPERTS, TABLE = "model.layers.0.mlp.experts", "model.layers.1.ple.ple_embedding.ngram_embedding"
SHARD = "tensors/model-00002-of-00003.safetensors"


def plain_tensors():
    rng, tensors = np.random.default_rng(0), {"norm.weight": torch.arange(3).bfloat16()}
    for layer, rows in (f"{EXPERTS}.0.up_proj", 64), (f"{EXPERTS}.1.up_proj", 32), ("odd.proj", 24):
        tensors[f"{layer}.weight"] = random_table(rng, rows, 128)[0]
        scales = torch.from_numpy(random_scales(rng, rows, 8, outliers=0.05))
        tensors[f"{layer}.weight_scale"] = scales.view(torch.float8_e4m3fn)
    tensors["mx.weight_packed"] = random_table(rng, 32, 96)[0]
    tensors["mxfp8.weight"] = torch.ones(32, 96).to(torch.float8_e4m3fn)
    for layer in "mx", "mxfp8":
        tensors[f"{layer}.weight_scale"] = torch.from_numpy(rng.integers(120, 123, (32, 3), np.uint8))
    return tensors | nvfp4_table(TABLE, [(32, 32)] * 2)[0]


def config(encoding=None):
    recipe = {"quant_algo": "NVFP4", "group_size": 16}
    declared = recipe | ({"weight_scale_encoding": encoding} if encoding else {})
    layers = {EXPERTS: declared, "odd.proj": recipe, TABLE: recipe}
    return {"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}


def write(folder, tensors=None):
    write_shards(folder, tensors or with_csf(plain_tensors(), "csf"), "tensors")
    (folder / "config.json").write_text(json.dumps(config("csf")))
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "[bold]model")


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def contents(tensors):
    return {k: (v.dtype, v.shape, v.flatten().view(torch.uint8).tolist()) for k, v in tensors.items()}


def stored(folder):
    return contents({k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()})


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_inspect(model):
    facts = json.loads(run("inspect", model, "--json").stdout)
    assert (facts["files"], facts["tensors"]) == (3, 18)
    assert facts["encodings"]["csf"]["matrices"] == 2 and facts["encodings"]["csf"]["decoded_bytes"] == 96 * 8
    assert [(table["shape"], table["decoded_bytes"]) for table in facts["ple_tables"]] == [([64, 32], 4096)]
    assert facts["memory"]["weights_bytes"] == sum(tensor.nbytes for tensor in plain_tensors().values())
    text = run("inspect", model).stdout
    for need in "csf_scales before vLLM 0.34", "csf_scales before vLLM 0.35", "ple_table before vLLM 0.33":
        assert need in text
    (model / "config.json").unlink()
    assert "on every vLLM: the config does not declare csf" in run("inspect", model).stdout


def test_an_ordinary_file_needs_no_hooks(tmp_path):
    save_file({"a": torch.ones(2)}, file := tmp_path / "a.safetensors")
    assert "no hooks" in run("inspect", file).stdout
    assert run("verify", file).stdout.startswith("OK")
    assert (
        "no CSF scales to convert" in run("convert", file, tmp_path / "out", "--to", "plain", code=2).stderr
    )


def test_convert_there_and_back(model, tmp_path):
    before, plain = files(model), plain_tensors()
    source = model
    for step, target in enumerate(["csf_32x2_v1", "plain", "csf", "plain"]):
        output = run("convert", source, folder := tmp_path / f"new/{step}", "--to", target).stdout
        expected = plain
        if target != "plain":
            mxfp4 = with_csf({"mx.weight_scale": plain["mx.weight_scale"]}, "mxfp4_csf")
            expected = with_csf({k: v for k, v in plain.items() if k != "mx.weight_scale"}, target) | mxfp4
            assert "1 scales are plain" in output
        assert stored(folder) == contents(expected)
        assert json.loads((folder / "config.json").read_text()) == config(target != "plain" and target)
        index = json.loads((folder / INDEX).read_text())
        assert set(index["weight_map"]) == set(expected) and (folder / "tokenizer.json").is_file()
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
        run("verify", source := folder)
    assert files(model) == before and names_in(tmp_path / "new") == set("0123")


def test_a_terminal_gets_a_progress_bar_that_fills(model, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    bar = run("convert", model, tmp_path / "out", "--to", "plain").stderr
    assert "Converting" in bar and "100%" in bar


def test_convert_overwrites_nothing(model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "file").write_text("mine")
    before = files(tmp_path)
    for output in (
        model,
        model / "inside",
        tmp_path / "link",
        tmp_path / "link/inside",
        tmp_path,
        tmp_path / "file",
    ):
        message = run("convert", model, output, "--to", "plain", code=2).stderr
        assert "never written to" in message or "already exists" in message
    assert files(tmp_path) == before


STALLING = """
import sys
from radiance_hooks.cli.checkpoint import app
from radiance_hooks.formats.checkpoint import convert

def stall(*arguments, write=convert.write_shard):
    write(*arguments)
    print("torch" in sys.modules, flush=True)
    sys.stdin.read()

convert.write_shard = stall
app()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_conversion_leaves_no_checkpoint_and_can_be_run_again(model, tmp_path, number):
    arguments = ["convert", model, tmp_path / "out", "--to", "plain"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLING, *arguments], **pipes) as child:
        assert child.stdout.readline() == b"False\n"  # one shard is written, and torch was not needed
        assert "another conversion is writing" in run(*arguments, code=2).stderr
        child.send_signal(number)
        child.wait(30)
    assert names_in(tmp_path) == {model.name} | ({".out.partial"} if number == signal.SIGKILL else set())
    run(*arguments)
    assert names_in(tmp_path) == {model.name, "out"}
    assert stored(tmp_path / "out") == contents(plain_tensors())


def test_a_full_disk_leaves_nothing_and_the_next_try_works(model, tmp_path, room_for):
    arguments = "convert", model, tmp_path / "out", "--to", "plain"
    (model / "tokenizer.json").write_text(" " * 100_000)
    for size in 0, 2000, 99_000:  # in a scale, in a shard, and in the last file
        with room_for(size):
            said = run(*arguments, code=2).stderr
        assert f"cannot write {tmp_path}/out: File too large" in said and names_in(tmp_path) == {model.name}
    run(*arguments)


def test_a_shard_that_conversion_empties_leaves_no_gap(tmp_path):
    tensors = with_csf(plain_tensors(), "csf")
    lone = f"{EXPERTS}.0.up_proj.weight_scale.nvfp4_csf_exceptions"
    shards = [{name: tensors.pop(name)} for name in ("norm.weight", lone)] + [tensors]
    (model := tmp_path / "model").mkdir()
    for number, shard in enumerate(shards, 1):
        save_file(shard, model / f"model-0{number}-of-03.safetensors")
    run("convert", model, out := tmp_path / "out", "--to", "plain")
    assert names_in(out) == {INDEX, "model-01-of-02.safetensors", "model-02-of-02.safetensors"}
    assert stored(out) == contents(plain_tensors())
    run("verify", out)


def test_verify_lists_every_bad_tensor_and_convert_leaves_nothing(tmp_path):
    tensors = with_csf(plain_tensors(), "csf")
    names = [f"{EXPERTS}.{expert}.up_proj.weight_scale.nvfp4_csf_fixed" for expert in (0, 1)]
    for name in names:
        tensors[name][0, 0] = 250
    tensors[nan := f"{TABLE}.shard_1.weight_scale"].view(torch.uint8)[5, 1] = 0x7F
    model = write(tmp_path / "[red]model", tensors)
    result = json.loads(run("verify", model, "--json", code=1).stdout)
    assert not result["ok"] and {problem.split()[0] for problem in result["problems"]} == {*names, nan}
    assert f"in {model}/tensors/model-" in run("verify", model, code=1).stdout
    assert "base 250" in run("convert", model, tmp_path / "out", "--to", "plain", code=2).stderr
    assert names_in(tmp_path) == {model.name}


def rewrite(change):
    def damage(model):
        tensors = with_csf(plain_tensors(), "csf")
        change(tensors, f"{EXPERTS}.0.up_proj.weight_scale")
        write(model, tensors)

    return damage


def index_with(name, file):
    def damage(model):
        weight_map = json.loads((model / INDEX).read_text())["weight_map"] | {name: file}
        (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    return damage


def repeat_a_shard(model):
    shutil.copy(model / SHARD, model / "copy.safetensors")
    index_with(next(iter(load_file(model / SHARD))), "copy.safetensors")(model)


def edit_shard(edit):
    return lambda model: (model / SHARD).write_bytes(edit((model / SHARD).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (edit_shard(lambda data: data[:-1]), f"{SHARD}: the file is truncated: it has"),
        (edit_shard(lambda data: data[:50]), "truncated inside its header"),
        (edit_shard(lambda data: b""), "truncated inside its header"),
        (edit_shard(lambda data: bytes(len(data))), "begins with zeros"),
        (edit_shard(lambda data: b"\2" + bytes(7) + b"[]"), "damaged safetensors header"),
        (lambda model: (model / f"{SHARD}.aria2").touch(), "its download is unfinished"),
        (edit_shard(lambda data: data + b"x"), "1 stray bytes"),
        (edit_shard(lambda data: data.replace(b'"U8"', b'"U9"')), "do not agree"),
        (edit_shard(lambda data: data.replace(b"{", b"[", 1)), "damaged safetensors header"),
        (edit_shard(lambda data: b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (edit_shard(lambda data: b"<!DOCTYPE html>"), "not a safetensors file"),
        (lambda model: (model / SHARD).unlink(), f"{SHARD}: the file is missing"),
        (lambda model: (model / INDEX).write_text("{"), "not valid JSON"),
        (lambda model: (model / INDEX).write_text("{}"), '"weight_map" must map'),
        (lambda model: (model / "config.json").write_text("[]"), "expected a JSON object"),
        (index_with("ghost", SHARD), "ghost in "),
        (index_with("ghost", "../other.safetensors"), "outside its folder"),
        (repeat_a_shard, "it is repeated"),
        (rewrite(lambda t, scale: t.pop(f"{scale}.nvfp4_csf_fixed")), "nvfp4_csf_fixed is missing"),
        (rewrite(lambda t, scale: t.update({scale: torch.ones(1)})), "also stored as csf parts"),
        (rewrite(lambda t, scale: t.update({f"{scale}.csf32_codes": torch.ones(1)})), "also has"),
        (
            rewrite(lambda t, scale: t.update({f"{scale}.nvfp4_csf_exceptions": torch.ones(1)})),
            "dtype is F32",
        ),
        (
            rewrite(lambda t, scale: t.update({scale[:-6]: torch.ones(8, 8).byte()})),
            "does not fit its weight",
        ),
        (rewrite(lambda t, scale: t.pop(f"{TABLE}.weight_scale_2")), "global scale is missing"),
    ],
)
def test_damage_fails_verify_and_stops_the_others(model, tmp_path, damage, problem):
    damage(model)
    assert problem in run("verify", model, code=1).stdout
    assert problem in run("inspect", model, code=2).stderr
    assert problem in run("convert", model, tmp_path / "out", "--to", "plain", code=2).stderr


def test_a_tensors_name_cannot_steer_the_terminal(tmp_path):
    table = "\x1b]0;title\x07.ngram_embedding"
    tensors = nvfp4_table(table, [(32, 32)])[0]
    outputs = [run("inspect", write(tmp_path / "whole", tensors)).stdout]
    del tensors[f"{table}.weight_scale_2"]
    damaged = write(tmp_path / "damaged", tensors)
    outputs += [run("verify", damaged, code=1).stdout, run("inspect", damaged, code=2).stderr]
    assert all(r"\x1b]0;title\x07" in output and "\x1b" not in output for output in outputs)


def test_paths_that_are_no_checkpoint(tmp_path):
    assert "[b]nowhere does not exist" in run("verify", tmp_path / "[b]nowhere", code=2).stderr
    assert "holds no safetensors files" in run("inspect", tmp_path, code=2).stderr


def test_shards_are_found_without_an_index_and_with_one_saved_on_windows(model):
    expected = run("verify", model).stdout
    (model / INDEX).write_text((model / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run("verify", model).stdout == expected
    (model / INDEX).unlink()
    assert run("verify", model).stdout == expected


def test_convert_follows_linked_folders_and_refuses_the_working_directory(model, tmp_path, monkeypatch):
    (pooling := tmp_path / "elsewhere").mkdir()
    (pooling / "config.json").write_text("{}")
    (model / "1_Pooling").symlink_to(pooling)
    (model / "loop").symlink_to(model)
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    assert "a new folder inside it" in run("convert", model, ".", "--to", "plain", code=2).output
    run("convert", model, "inner", "--to", "plain")
    assert (out / "inner/1_Pooling/config.json").exists() and not (out / "inner/loop").exists()


def test_verify_compares_the_files_with_the_config_and_the_index(model):
    (model / "config.json").write_text(json.dumps(config("csf") | {"text_config": {"split_ngram_parts": 3}}))
    index = json.loads((model / INDEX).read_text())
    files = set(index["weight_map"].values())
    index["weight_map"]["norm.weight"] = min(files - {index["weight_map"]["norm.weight"]})
    (model / INDEX).write_text(json.dumps(index))
    problems = run("verify", model, "--json", code=1).stdout
    assert "split_ngram_parts is 3" in problems and "lists it under" in problems
