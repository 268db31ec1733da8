"""A checkpoint's files, their numbering and its index must agree with each other."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from radiance_hooks.cli.checkpoint import app
from radiance_hooks.formats.checkpoint.folder import INDEX


def write(folder, names, listed=None, **index):
    """A file with one tensor for each name, and an index of those in `listed`."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({f"of {name}": np.ones(2, np.uint8)}, folder / f"{name}.safetensors")
    if listed is not None:
        weight_map = {f"of {name}": f"{name}.safetensors" for name in listed}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map, **index}))
    return folder


def of(total, *numbers, prefix="model"):
    return [f"{prefix}-{number:05}-of-{total:05}" for number in numbers]


def run(*arguments, code):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize(
    ("names", "listed", "problem"),
    [
        (of(4, 1, 2, 4), None, "model-00003-of-00004.safetensors: the file is missing. "),
        (of(4, 2, 3, 4), None, "model-00001-of-00004.safetensors: the file is missing. "),
        (of(4, 1), None, "model-00002-of-00004.safetensors: the file is missing, with 2 more"),
        (of(3, 0, 2), None, "model-00001-of-00003.safetensors: the file is missing"),
        (of(2, 1, prefix="tensors/model.safetensors"), None, "tensors/model.safetensors-00002-of-00002"),
        (["m_1_of_10", "m_10_of_10"], None, "m_2_of_10.safetensors: the file is missing, with 7 more"),
        (["layers-0", "layers-2", "mtp"], None, "layers-1.safetensors: the file is missing"),
        (of(4, 1, 2, 4), of(4, 1, 2, 4), "model-00003-of-00004.safetensors: the file is missing"),
        (of(2, 1, 2), of(2, 1), f"00002.safetensors: vLLM would not load this shard, because {INDEX}"),
        (of(2, 1) + of(2, 2, prefix="tensors/model"), None, "the other shards are in another folder"),
        (of(2, 1) + of(3, 2, 3), None, "belong to different sets"),
        (of(2, 1, 2) + of(3, 3), of(2, 1, 2), "belong to different sets"),
        (of(2, 1, 2, 3), None, "00003-of-00002.safetensors: its number is beyond"),
    ],
)
def test_an_incomplete_set_stops_every_command(tmp_path_factory, names, listed, problem):
    model, elsewhere = write(tmp_path_factory.mktemp("m"), names, listed), tmp_path_factory.mktemp("out")
    assert problem in run("verify", model, code=1)
    first = json.loads(run("verify", model, "--json", code=1))["problems"][0]
    assert first in run("inspect", model, code=2)
    assert first in run("convert", model, elsewhere / "out", "--to", "csf", code=2)
    assert not any(elsewhere.iterdir())


@pytest.mark.parametrize(
    "names",
    [
        of(2, 1, 2),
        of(2, 0, 1),
        of(2, 0, 1, 2),
        ["model-00001-of-000002", "model-00002-of-000002", "model_mtp"],
        of(1, 1) + of(2, 1, 2, prefix="vision"),
        ["layers-0", "layers-1", "outside"],
    ],
)
@pytest.mark.parametrize("indexed", [False, True])
def test_whole_sets_pass_however_they_are_numbered(tmp_path, names, indexed):
    write(tmp_path, names, names if indexed else None, metadata={"total_size": 2 * len(names)})
    (tmp_path / f"._{names[0]}.safetensors").write_text("what macOS adds")
    facts = json.loads(run("verify", tmp_path, "--json", code=0))
    assert (facts["files"], facts["notes"]) == (len(names), [])


def test_the_gap_that_release_0_1_left_in_a_converted_checkpoint_is_a_note(tmp_path):
    (model := tmp_path / "model").mkdir()
    weight_map = {}
    for layer, name in enumerate(of(3, 1, 3)):
        shapes = {f"l{layer}.weight": (128, 64), f"l{layer}.weight_scale": (128, 4)}
        save_file(
            {key: np.ones(shape, np.uint8) for key, shape in shapes.items()}, model / f"{name}.safetensors"
        )
        weight_map |= dict.fromkeys(shapes, f"{name}.safetensors")

    def write_index(total_size):
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (model / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    write_index(2 * 128 * 68)
    assert "Note: the shards' numbers leave a gap" in run("verify", model, code=0)
    run("inspect", model, code=0)
    run("convert", model, tmp_path / "again", "--to", "csf", code=0)
    assert "Note: the shards' numbers leave a gap" in run("verify", tmp_path / "again", code=0)
    write_index(3 * 128 * 68)  # somebody has taken a lost shard's tensors off the index
    assert "model-00002-of-00003.safetensors: the file is missing" in run("verify", model, code=1)


def test_one_shard_can_be_verified_alone(tmp_path):
    assert run("verify", next(write(tmp_path, of(4, 2)).iterdir()), code=0).startswith("OK")


def test_tensors_that_the_index_lacks_fail_verify(tmp_path):
    write(tmp_path, ["model", "model_mtp"], ["model"])
    assert f"model_mtp.safetensors: {INDEX} does not list it" in run("verify", tmp_path, code=1)
    (tmp_path / "model_mtp.safetensors").unlink()
    save_file({"of model": np.ones(2), "extra": np.ones(2)}, tmp_path / "model.safetensors")
    assert f"extra in {tmp_path}/model.safetensors: {INDEX} does not" in run("verify", tmp_path, code=1)
    run("inspect", tmp_path, code=0)


def test_a_broken_link_is_not_taken_for_no_index(tmp_path):
    (write(tmp_path, ["model"]) / INDEX).symlink_to("../blobs/absent")
    assert "the index is a broken link" in run("verify", tmp_path, code=1)


def test_what_published_checkpoints_also_have_is_a_note(tmp_path):
    write(tmp_path, ["model", "consolidated"], ["model"], metadata={"total_size": 4})
    said = run("verify", tmp_path, code=0)
    assert "consolidated.safetensors is not checked" in said and "4 bytes, but the tensors have 2" in said
