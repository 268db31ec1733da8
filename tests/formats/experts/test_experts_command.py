"""The statistics file and `radiance-hooks experts`."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from radiance_hooks.cli.experts import experts
from radiance_hooks.formats.experts import heatmap as expert_heatmap
from radiance_hooks.formats.experts import stats_file
from radiance_hooks.formats.experts.stats_file import Layer, Record

# Written by a real server, with other names for its host and model. Never edit it: every later release must read it.
VERSION_1 = Path(__file__).parents[2] / "experts" / "data" / "experts-v1.json"
app = typer.Typer()
app.command()(experts)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def facts(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def layer(number, counts, *, part="target", served=None, weights=None, reason=None):
    tokens = sum(counts or ())
    weights = weights or (counts and [count / 2 for count in counts])
    served = tokens if served is None else served
    return Layer(
        f"model.layers.{number}.mlp.experts",
        part,
        len(counts or "four"),
        tokens,
        served,
        counts,
        weights,
        reason,
    )


def store(folder, name, *layers, **fields):
    record = Record(name, "run", "tiny", "2026-01-01T00:00:00", "2026-01-01T00:01:00", True, {}, list(layers))
    stats_file.write(path := folder / f"experts-{name}.json", dataclasses.replace(record, **fields))
    return path


def test_a_version_1_file_still_opens():
    found = facts(VERSION_1)
    stored = json.loads(VERSION_1.read_text())["layers"]
    assert [row["label"] for row in found["layers"]] == ["0", "1", "2", "3", "draft 0"]
    assert [(row["counts"], row["weights"]) for row in found["layers"]] == [
        (s["counts"], s["weights"]) for s in stored
    ]
    assert found["tokens"] == sum(stored[0]["counts"]) // 2 > 0


def test_ranks_runs_and_stages_merge(tmp_path):
    store(tmp_path, "tp0", layer(10, [3, 0, 0, 0], served=5), layer(10, [0, 0, 0, 7], part="draft"))
    store(tmp_path, "tp1", layer(10, [0, 2, 0, 0], served=0))
    store(tmp_path / "other host", "stage", layer(2, [1, 1, 1, 2]))
    store(tmp_path, "later", layer(2, [1, 0, 0, 0]), layer(10, [1, 0, 0, 0]), run_id="again", complete=False)
    found = facts(tmp_path)
    assert [(row["label"], row["counts"], row["note"]) for row in found["layers"]] == [
        ("2", [2, 1, 1, 2], None),
        ("10", [4, 2, 0, 0], None),
        ("draft 10", [0, 0, 0, 7], None),
    ]
    assert [found[key] for key in ("runs", "files", "unfinished_files", "tokens")] == [2, 4, 1, 6]
    (tmp_path / "experts-tp1.json").unlink()
    assert "only 4 of 6 tokens were counted" in run(tmp_path).stdout


def test_copies_and_other_files_add_nothing(tmp_path):
    shutil.copy(store(tmp_path, "a", layer(0, [1, 0, 0, 0])), tmp_path / "backup.json")
    newer = store(tmp_path, "a", layer(0, [5, 1, 0, 0]), written="2026-01-01T00:02:00")
    (tmp_path / "notes.json").write_text("not ours")
    (tmp_path / ".experts-b.json.tmp").write_text('{"format": "radiance_ho')
    for _ in range(2):  # the second time, its own output lies among the inputs
        found = facts(tmp_path, newer, "--keep", tmp_path / "keep.json")
        assert (found["files"], found["layers"][0]["counts"]) == (1, [5, 1, 0, 0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_with_new_fields_reads_the_same(tmp_path, encoding):
    content = json.loads(VERSION_1.read_text()) | {"added later": 1}
    (tmp_path / "experts-a.json").write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
    assert facts(tmp_path) == facts(VERSION_1)


def test_imbalance_cold_experts_and_coverage(tmp_path):
    store(tmp_path, "a", layer(0, [1, 70, 0, 20, 9], weights=[6.0, 1.0, 0.0, 2.0, 1.0]))
    (row,) = facts(tmp_path)["layers"]
    assert (row["imbalance"], row["unused"], row["cold"], row["covering"]) == (3.5, 1, [0, 2], [1, 3])
    assert facts(tmp_path, "--share", 0.91)["layers"][0]["covering"] == [1, 3, 4]
    assert facts(tmp_path, "--share", 1)["layers"][0]["covering"] == [1, 3, 4, 0]
    assert facts(tmp_path, "--cold", 0)["layers"][0]["cold"] == [2]
    assert facts(tmp_path, "--by", "weight", "--share", 0.8)["layers"][0]["covering"] == [0, 3]
    assert ["0", "100", "5", "3.50", "2", "1", "2:", "0", "2"] in map(
        str.split, run(tmp_path).stdout.splitlines()
    )


def test_exports_keep_what_was_not_counted_apart_from_zero(tmp_path):
    store(tmp_path, "a", layer(0, [0, 1, 3, 12]), layer(1, None, reason="a monolithic kernel"))
    picture, table, keep = (tmp_path / "out" / name for name in ("map.png", "all.csv", "keep.json"))
    result = run(tmp_path, "--heatmap", picture, "--csv", table, "--keep", keep)
    assert "Layer 1: not counted: a monolithic kernel." in result.stdout
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["expert"], row["tokens"], row["weight_sum"]) for row in rows] == [
        ("0", "0", "0.0"), ("1", "1", "0.5"), ("2", "3", "1.5"), ("3", "12", "6.0"),
    ]  # fmt: skip
    assert list(json.loads(keep.read_text())["target"].values()) == [[3, 2], None]
    image = Image.open(picture)
    cells = [expert_heatmap.colour(load) for load in (0, 0.25, 0.75, 3)]
    lines = ([image.getpixel((x, y)) for x in range(100, 400, 80)] for y in (76, 116))
    assert list(lines) == [cells, [expert_heatmap.NOT_COUNTED] * 4]
    assert len(set(cells)) == 4


def test_names_stay_text(tmp_path):
    odd = dataclasses.replace(layer(0, [1, 0, 0, 0]), name="=SUM(A1),[red]x")
    store(tmp_path, "a", odd, model="[bold]m\x1b[2J")
    shown = run(tmp_path, "--csv", tmp_path / "a.csv", "--heatmap", tmp_path / "a.png").stdout
    assert "[bold]m\\x1b[2J" in shown
    assert odd.name in shown
    assert next(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))["layer"] == "'" + odd.name


def test_models_are_not_mixed_unasked(tmp_path):
    store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    store(tmp_path, "b", layer(0, [0, 1, 0, 0]), model="/copy/of/tiny")
    store(tmp_path, "c", layer(0, [1, 1]), model="small")
    assert "3 models: /copy/of/tiny, small, tiny" in refusal(tmp_path)
    assert facts(tmp_path, "--model", "tiny", "--model", "/copy/of/tiny")["layers"][0]["counts"] == [
        1,
        1,
        0,
        0,
    ]
    assert "has 2 experts, and 4" in refusal(tmp_path, "--model", "tiny", "--model", "small")
    assert "no statistics of the model 'big'" in refusal(tmp_path, "--model", "big")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "format version is 2"),
        ('"version":1', '"version":"1"', "version must be a whole number"),
        ("]}", "", "not valid JSON"),
        ('"model"', '"mode"', "model is missing"),
        ('"counts":[1,', '"counts":[', "must each hold 4 numbers"),
        ('"counts":[1,', '"counts":[-1,', "a count cannot be -1"),
        ('"weights":[0.5', '"weights":[NaN', "a weight cannot be nan"),
        ('"tokens":1', '"tokens":"1"', "tokens cannot be '1'"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, old, new, message):
    file = store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    file.write_text(file.read_text().replace(old, new))
    assert str(file) in (said := refusal(tmp_path))
    assert message in said


def test_bad_arguments(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "absent")
    assert "holds no expert statistics" in refusal(tmp_path)
    store(tmp_path, "a", layer(0, None, reason="a monolithic kernel"))
    assert "not counted: a monolithic kernel" in refusal(tmp_path)
    file = store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    assert "0.9 is 90%" in refusal(tmp_path, "--share", 90)
    assert "--cold must be" in refusal(tmp_path, "--cold", "nan")
    assert "would be overwritten" in refusal(tmp_path, "--keep", file)
    assert "cannot write" in refusal(tmp_path, "--csv", tmp_path)


def test_a_full_disk_leaves_the_last_file_whole(tmp_path):
    file = store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    file.with_name(f".{file.name}.tmp").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        store(tmp_path, "a", layer(0, [2, 0, 0, 0]))
    assert list(tmp_path.iterdir()) == [file]
    assert stats_file.read(file).layers[0].counts == [1, 0, 0, 0]


def test_a_run_that_was_not_counted_gives_its_own_reason(tmp_path):
    store(tmp_path, "a", layer(0, [1, 2, 3, 4]))
    store(tmp_path, "b", layer(0, None, served=5, reason="dual-batch overlap"))
    assert "only 10 of 15 tokens were counted: dual-batch overlap" in run(tmp_path).stdout
    store(tmp_path, "c", dataclasses.replace(layer(1, None), experts=0))
    assert "experts cannot be 0" in refusal(tmp_path)
