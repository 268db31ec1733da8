"""`radiance-hooks report`"""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
import tracemalloc

import pytest
from typer.testing import CliRunner
from xopen import xopen

from radiance_hooks.cli import log_reader
from radiance_hooks.cli.main import app
from radiance_hooks.engine import records


def record(event, pid, run="new", **fields):
    moment = {"old": "2026-01-01T00:00:00Z", "new": "2026-01-02T00:00:00Z"}[run]
    fields = {"hook": "mine", **fields, "pid": pid, "run_id": run, "host": "box"}
    return {"event": f"hook.{event}", "level": "info", "timestamp": moment, **fields}


def report(events, *arguments, render=records.to_json):
    text = "".join(
        f'\x1b[36m(Worker pid=1)\x1b[0m {render(event)}\r\nINFO {{"foreign": 1}}\n' for event in events
    )
    torn = render(record("fired", 1234, rank=1))[:-18]
    return CliRunner().invoke(app, ["report", "-", *arguments], input=b"\xff\xfe\n" + (text + torn).encode())


FRONT_END = record("applied", 1, target="a:b")
RANK_0 = [record("applied", 10, target="a:b"), record("fired", 10, rank=0, target="a:b")]


@pytest.mark.parametrize("render", [records.to_json, records.to_console])
def test_the_latest_run_is_shown_by_process_and_rank(render):
    skipped = record("skipped", 11, rank=1, reason="[red]no such layer")
    events = [record("fired", 5, "old", rank=0), FRONT_END, *RANK_0, skipped, record("summary", 5, "old")]
    shown = json.loads(report(events, "--json", render=render).stdout)
    assert (shown["run_id"], shown["runs"]) == ("new", ["old", "new"])
    states = [(p["pid"], p["rank"], p["hooks"]["mine"]["state"]) for p in shown["processes"]]
    assert states == [(1, None, "applied"), (10, 0, "fired"), (11, 1, "skipped")]
    assert "[red]no such layer" in report(events, render=render).stdout
    assert "pid 5" in report(events, "--run", "old", render=render).stdout


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        ([FRONT_END, *RANK_0, record("fired", 11, rank=1)], None),
        ([*RANK_0, record("skipped", 11, rank=1, reason="no such layer")], None),
        ([record("fired", 1), record("applied", 10, rank=0)], None),
        (
            [*RANK_0, record("applied", 11, rank=1), record("skipped", 11, reason="one site")],
            "rank 1, pid 11",
        ),
        ([*RANK_0, record("fired", 11, rank=1, hook="other")], "rank 1, pid 11"),
        ([*RANK_0, record("failed", 11, rank=1, reason="it moved")], "failed (it moved)"),
        ([record("fired", 5, "old", rank=0), record("skipped", 10, rank=0, reason="BF16")], "skipped (BF16)"),
        ([record("fired", 10, rank=0, hook="mime")], "nearest valid name is 'mime'"),
        ([], "holds no radiance_hooks event"),
    ],
)
def test_require(events, problem):
    result = report(events, "--require", "mine")
    assert result.exit_code == (1 if problem else 0)
    assert (problem or "") in result.stderr


def test_a_console_line_cut_anywhere_is_no_event():
    line = records.to_console(record("fired", 1234, rank=1))
    assert records.parse(line)["host"] == "box"
    assert [records.parse(line[:end]) for end in range(len(line))] == [None] * len(line)


def test_patches_for_other_releases_are_no_reason_and_inherited_ones_count():
    variant = record("skipped", 11, rank=1, reason="requires vllm<0.35", variant=True)
    result = report([*RANK_0, variant, record("summary", 10, state="fired", patches=77)], "--require", "mine")
    assert result.exit_code == 1 and "rank 1, pid 11" in result.stderr
    assert "requires" not in result.stdout and " 77 " in result.stdout


def test_a_log_without_counts_does_not_say_that_a_fired_hook_was_never_applied():
    shown = report([record("summary", 10, rank=0, state="fired")]).stdout
    assert ["mine", "fired"] in map(str.split, shown.splitlines())


def test_a_summary_adds_its_reason_only_where_that_is_new():
    skips = [record("skipped", 10, reason=reason, layers=2) for reason in ("BF16", "LoRA")]
    summaries = [record("summary", pid, state="skipped", reason="BF16; LoRA") for pid in (10, 11)]
    shown = json.loads(report([*skips, *summaries], "--json").stdout)
    assert [process["hooks"]["mine"]["reasons"] for process in shown["processes"]] == [
        ["BF16 (layers 2)", "LoRA (layers 2)"],
        ["BF16; LoRA"],
    ]


def test_a_real_log_and_a_missing_one(project):
    project.run("from toy.core import f; f(1)")
    assert "fired" in project.cli("report", project.log, "--require", "plus").stdout
    assert "No such file" in project.cli("report", "absent.jsonl", code=2).stderr
    assert "No such file" in project.cli("report", "~nobody-at-all/log", code=2).stderr


def report_of(content, *arguments):
    return CliRunner().invoke(app, ["report", "-", *arguments], input=content)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


@pytest.mark.parametrize("render", [records.to_json, records.to_console])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: bz2.compress(text.encode(), 1),
        lambda text: lzma.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: bytes(100) + text.encode(),
        each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
        each_line(lambda line: json.dumps({"entry": {"MESSAGE": f"(Worker pid=1) {line}"}})),
        each_line(lambda line: '{"pod":"a"} ' + line),
        each_line(lambda line: line[:70] + line),
        each_line(lambda line: line[:-30] + line),
    ],
)
def test_a_log_reads_the_same_however_it_was_kept(render, save):
    text = "".join(
        render(event) + "\n" for event in [*RANK_0, record("skipped", 11, reason='caf\xe9 {"a": 1}')]
    )
    result = report_of(save(text), "--json", "--require", "mine")
    assert (result.exit_code, result.stdout) == (0, report_of(text, "--json").stdout)


FIRED = records.to_json(RANK_0[1]) + "\n"
INACTIVE = record("", 12, reason="nothing switched them on") | {"event": "hooks.inactive"}


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        (json.dumps(RANK_0, indent=2), 2, "indented"),
        ('"' + FIRED.replace('"', '""'), 2, "CSV"),
        (FIRED.encode("utf-16-le"), 2, "UTF-8"),
        (gzip.compress(FIRED.encode(), mtime=0)[:40], 2, "up to line 0"),
        (b"PK\x03\x04", 2, "zip archive"),
        ("INFO vLLM is ready\n", 1, "RADIANCE_LOG_LEVEL"),
        (records.to_json(record("fired", 5, "old")) + "\n" + records.to_json(INACTIVE), 1, "did not load"),
    ],
)
def test_only_a_log_that_says_so_means_that_the_hooks_did_not_load(content, code, cause):
    result = report_of(content, "--require", "mine")
    assert result.exit_code == code and cause in result.stderr
    assert ("did not load" in result.stderr) == (cause == "did not load")


every_compression = pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zst"])


def compressed(folder, kind, text):
    with xopen(folder / "packed", "w", format=kind, threads=0) as file:
        file.write(text)
    return (folder / "packed").read_bytes()


@pytest.mark.parametrize("name", ["log", "log.gz", "log.zst"])
@pytest.mark.parametrize("kind", [None, "gz", "bz2", "xz", "zst"])
def test_the_content_decides_and_not_the_name(tmp_path, kind, name):
    (tmp_path / name).write_bytes(compressed(tmp_path, kind, FIRED))
    result = CliRunner().invoke(app, ["report", str(tmp_path / name), "--json"])
    assert (result.exit_code, result.stdout) == (0, report_of(FIRED, "--json").stdout)


@every_compression
@pytest.mark.parametrize("damage", [lambda data: data[:30], lambda data: data[:6] + b"\xff" * 99])
def test_damage_is_named(tmp_path, kind, damage):
    result = report_of(damage(compressed(tmp_path, kind, FIRED)))
    assert result.exit_code == 2 and "only up to line 0 (" in result.stderr


@pytest.mark.parametrize("kind", ["gz", "xz", "zst"])  # bzip2 gives nothing of a block that is cut
def test_a_cut_file_is_read_up_to_the_cut(tmp_path, kind):
    text = FIRED + "".join(f"INFO step {step}\n" for step in range(40_000))
    result = report_of(compressed(tmp_path, kind, text)[:-20], "--require", "mine")
    assert result.exit_code == 0 and "only up to line" in result.output


def test_a_pipe_that_does_not_end_is_read_until_ctrl_c():
    def interrupt(event):
        raise KeyboardInterrupt

    source, sink = os.pipe()
    with os.fdopen(source, "rb"), os.fdopen(sink, "wb", buffering=0) as server:
        server.write(FIRED.encode())
        reading = log_reader.read(f"/dev/fd/{source}", "pipe", interrupt)
    assert (reading.events, reading.damage) == (1, None)


def test_the_other_commands_need_no_xopen():
    program = "import sys, radiance_hooks.cli.main; sys.exit('xopen' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(("state", "code"), [("fired", 0), ("applied", 1)])
def test_a_hook_for_the_api_process_must_have_fired_there(state, code):
    api = record("summary", 1, state=state, process="api", expected=True)
    other = record("summary", 11, rank=1, state="applied", process="api", expected=False)
    assert report([api, *RANK_0, other], "--require", "mine").exit_code == code


def test_a_long_log_is_folded_as_it_is_read(tmp_path):
    log = tmp_path / "restarts.jsonl"
    with log.open("w") as file:
        for run in range(2000):
            origin = {"run_id": f"r{run}", "timestamp": f"2026-01-01T00:00:00.{run:06}Z"}
            print(json.dumps(record("skipped", 1, reason=str(run) * 2000) | origin), file=file)
    CliRunner().invoke(app, ["report", "--help"])
    tracemalloc.start()
    latest = CliRunner().invoke(app, ["report", str(log), "--json"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < log.stat().st_size / 3
    shown = json.loads(latest.stdout)
    assert shown["run_id"] == "r1999" and len(shown["runs"]) == 2000
    early = json.loads(CliRunner().invoke(app, ["report", str(log), "--json", "--run", "r7"]).stdout)
    assert early["processes"][0]["hooks"]["mine"]["reasons"] == ["7" * 2000]
