"""`radiance-hooks report`"""

import json

import pytest
from typer.testing import CliRunner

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
