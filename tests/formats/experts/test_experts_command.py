"""The statistics file and `radiance-hooks experts`."""

import csv
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import matplotlib.image
import pytest
import typer
from typer.testing import CliRunner

from radiance_hooks.cli.experts import experts
from radiance_hooks.formats.experts import heatmap, stats_file, usage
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


@pytest.mark.parametrize("length", [30, None], ids=["cut", "whole"])
def test_what_a_killed_writer_leaves_is_not_read(tmp_path, monkeypatch, length):
    file = store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    with monkeypatch.context() as killed:
        for step in "replace", "unlink":
            killed.setattr(Path, step, lambda *_: None)
        store(tmp_path, "a", layer(0, [5, 0, 0, 0]), written="2026-01-01T00:02:00")
    (leftover,) = set(tmp_path.iterdir()) - {file}
    leftover.write_bytes(leftover.read_bytes()[:length])
    found = facts(tmp_path)
    assert (found["files"], found["layers"][0]["counts"]) == (1, [1, 0, 0, 0])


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


def bands(picture):
    """The map's rows, each as its wide runs of colour."""

    def runs(items, shortest):
        return [item for item, run in itertools.groupby(items) if len(list(run)) >= shortest]

    lines = (matplotlib.image.imread(picture)[..., :3] * 255).round().astype(int).tolist()
    wide = ([tuple(colour) for colour in runs(line, 200) if colour != [255] * 3] for line in lines)
    return list(filter(None, runs(wide, 20)))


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
    cells = [heatmap.colour(load) for load in (0, 0.25, 0.75, 3)]
    assert bands(picture) == [cells, [heatmap.NOT_COUNTED]]
    assert len(set(cells)) == 4


def test_names_stay_text(tmp_path):
    odd = dataclasses.replace(layer(0, [1, 0, 0, 0]), name="=SUM(A1),[red]x")
    store(tmp_path, "a", odd, model="[bold]m\x1b[2J")
    shown = run(tmp_path, "--csv", tmp_path / "a.csv", "--heatmap", tmp_path / "a.png").stdout
    assert "[bold]m\\x1b[2J" in shown
    assert odd.name in shown
    assert next(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))["layer"] == "'" + odd.name


def test_the_heat_map_takes_no_name_for_a_formula(tmp_path):
    odd = dataclasses.replace(layer(0, [1, 3]), name=r"$\frac$")
    store(tmp_path, "a", odd, model=r"$\nonsense{$ 模型")
    with matplotlib.rc_context({"text.usetex": True}):
        assert run(tmp_path, "--heatmap", tmp_path / "a.png").stderr == f"Wrote {tmp_path}/a.png\n"
    assert bands(tmp_path / "a.png") == [[heatmap.colour(0.5), heatmap.colour(1.5)]]


def test_files_are_added_up_one_at_a_time(tmp_path):
    def peak(files):
        for number in range(files):
            store(tmp_path, str(number), layer(0, list(range(1000, 3000))))
        tracemalloc.start()
        merged, (_, most) = usage.load([tmp_path]), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert merged.layers[0].counts[0] == 1000 * files
        assert [row.counts[0] for row in merged.records[-1].layers] == [1000]
        return most

    assert peak(3) > peak(30) / 1.5


def test_a_pipe_is_read_once():
    source, sink = os.pipe()
    os.write(sink, VERSION_1.read_bytes())
    os.close(sink)
    assert facts(f"/dev/fd/{source}") == facts(VERSION_1)
    os.close(source)


def test_a_compressed_or_cut_file_is_not_left_out_in_silence(tmp_path):
    store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    store(tmp_path, "b", layer(0, [1, 0, 0, 0])).rename(tmp_path / "experts-b.json.gz")
    assert "experts-b.json.gz is compressed" in refusal(tmp_path)
    os.truncate((tmp_path / "experts-b.json.gz").rename(tmp_path / "renamed.json"), 100)
    assert "renamed.json: not valid JSON" in refusal(tmp_path)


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
        ('"weights":[0.5', '"weights":[1' + "0" * 400, "a weight cannot be 1000"),
        ('"experts":4', '"experts":4000000000000', "experts cannot be 4000000000000"),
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
    file.write_text(file.read_text(), "utf-16")
    assert "would be overwritten" in refusal(tmp_path, "--csv", file)
    assert "cannot write" in refusal(tmp_path, "--csv", tmp_path)


def test_a_full_disk_leaves_the_last_file_whole(tmp_path, room_for):
    file = store(tmp_path, "a", layer(0, [1, 0, 0, 0]))
    with pytest.raises(OSError, match="File too large"), room_for(50):
        store(tmp_path, "a", layer(0, [2, 0, 0, 0]))
    assert list(tmp_path.iterdir()) == [file]
    assert stats_file.read(file).layers[0].counts == [1, 0, 0, 0]


def test_a_failed_export_keeps_every_old_file(tmp_path, room_for):
    table, picture = tmp_path / "a.csv", tmp_path / "a.png"
    for file in table, picture:
        file.write_text("old")
    with room_for(10_000):  # enough for the table alone
        said = refusal(VERSION_1, "--csv", table, "--heatmap", picture, "--keep", tmp_path / "new.json")
    assert f"cannot write {picture}: File too large" in said
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {table: "old", picture: "old"}


@pytest.mark.parametrize(
    ("rest", "cause"), [(">/dev/full", "No space left on device"), ("--json >&-", "it is closed")]
)
def test_standard_output_that_cannot_be_written_is_one_line_of_error(rest, cause):
    command = ["sh", "-c", f'"$0" -m radiance_hooks experts "$1" {rest}', sys.executable, VERSION_1]
    child = subprocess.run(command, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (
        2,
        f"radiance-hooks: cannot write to standard output: {cause}\n",
    )


def test_a_run_that_was_not_counted_gives_its_own_reason(tmp_path):
    store(tmp_path, "a", layer(0, [1, 2, 3, 4]))
    store(tmp_path, "b", layer(0, None, served=5, reason="dual-batch overlap"))
    assert "only 10 of 15 tokens were counted: dual-batch overlap" in run(tmp_path).stdout
    store(tmp_path, "c", dataclasses.replace(layer(1, None), experts=0))
    assert "experts cannot be 0" in refusal(tmp_path)
