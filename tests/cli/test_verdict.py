"""The verdict: what the console shows, and what `report` makes of it."""

import json

import pytest
from toy_project import ADD_100, hook
from typer.testing import CliRunner

from radiance_hooks.cli.main import app
from radiance_hooks.engine import folded, records
from radiance_hooks.engine.errors import Unconcerned

# The toy's own driver, for the console's rules. tests/serving/test_verdict.py has real servers.
SERVER = """
    import os, sys, types
    sys.modules["vllm"] = types.ModuleType("vllm")
    sys.modules["vllm"].__path__ = []
    import radiance_hooks
    from radiance_hooks.engine import applier, runtime
    from radiance_hooks.hooks.lifecycle import driver, ready

    applier.Engine._check_modules_exist = radiance_hooks.noop
    import toy.core

    runtime.engine.log.identity["rank"] = 0
    if os.environ.get("WARM_UP"):
        toy.core.f(1)
    ready.announce(runtime.engine, [driver.describe(ready=False) | {"is_worker": True}])
    driver.follow_late_hooks(runtime.engine)
    toy.core.f(1), toy.core.f(2)
    os._exit(0)
"""


def report(text, *arguments):
    return CliRunner().invoke(app, ["report", "-", *arguments], input=text)


def records_in(text):
    verdicts = folded.Unfolder()
    return [record for line in text.splitlines() for record in records.parse_all(line, verdicts)]


def events_in(text):
    return [record["event"] for record in records_in(text)]


def line(event, pid=10, level="info", **fields):
    origin = {"pid": pid, "run_id": "r1", "host": "box"}
    return records.to_console({"event": event, "level": level, "timestamp": "t", **fields, **origin}) + "\n"


def test_the_console_has_the_verdict_and_the_file_has_everything(project):
    done = project.run(SERVER, WARM_UP="1")
    assert events_in(done.stderr) == ["hooks.ready"]
    assert {"hook.applied", "hook.fired", "hook.skipped"} < {record["event"] for record in project.events()}
    [ready] = project.events("hooks.ready")
    assert ready["active"] == ["plus"] and "switched off" in ready["inactive"]["expert_stats"]
    for log in done.stderr, project.log.read_text():
        assert report(log, "--strict", "--require", "plus").stdout.startswith("Active hooks: plus.")


def test_the_verdict_leads_with_what_runs_in_short_lines(project):
    done = project.run(SERVER, WARM_UP="1")
    *lines, _ = done.stderr.splitlines()
    assert "Active hooks: plus." in lines[0]
    assert max(len(text) for text in lines if "vllm." not in text) <= 100  # a module's name has no space
    assert records_in(done.stderr) == project.events("hooks.ready")


@pytest.mark.parametrize(
    "keep",
    [
        lambda text: f"(EngineCore pid=1) {text}\r\n",
        lambda text: text.rstrip() + "\nINFO another process writes this\n",
        lambda text: json.dumps({"log": text + "\n", "stream": "stderr"}) + "\n",
    ],
)
@pytest.mark.parametrize(
    "reason", ["caf\xe9 \x1b[2J \udce9: no", "two\n\nlines " * 9, line("hook.fired", hook="x")]
)
def test_two_verdicts_come_back_whole_however_their_lines_were_kept(keep, reason):
    origin = {"event": "hooks.ready", "level": "info", "timestamp": "t", "run_id": "r1", "host": "box"}
    reasons = {pid: dict.fromkeys("ab", Unconcerned(f"{pid} {reason}")) for pid in (1, 2)}
    both = [{"verdict": "None.", "inactive": why, "pid": pid, **origin} for pid, why in reasons.items()]
    in_turn = zip(*(records.to_short_lines(each).split("\n") for each in both), strict=True)
    lines = [text for pair in in_turn for text in pair]
    assert all(map(str.isprintable, lines)) and records_in("".join(map(keep, lines))) == both


def test_a_hook_that_waits_for_traffic_is_no_warning_and_is_not_reported_so_once_it_has_fired(project):
    project.run(SERVER.replace("ready=False", "ready=True"))
    [summary] = project.events("hook.summary", hook="plus")
    assert (summary["state"], summary["level"]) == ("applied", "info")
    shown = report(project.log.read_text()).stdout
    [row] = [text.split() for text in shown.splitlines() if text.startswith("  plus ")]
    assert row == ["plus", "fired", "1", "f"]


@pytest.mark.parametrize("variables", [{"RADIANCE_LOG_FORMAT": "json"}, {"RADIANCE_LOG_LEVEL": "debug"}])
def test_json_and_the_debug_level_keep_every_event(project, variables):
    done = project.run(SERVER, **variables)
    assert list(map(records.parse, done.stderr.splitlines())) == project.events()


def test_without_lifecycle_no_verdict_is_due_and_the_console_hides_nothing(project):
    done = project.run(SERVER, RADIANCE_HOOK_LIFECYCLE="0")
    assert {"hook.applied", "hook.fired", "hook.skipped"} < set(events_in(done.stderr))


def test_a_hook_that_first_fires_on_traffic_is_shown_once(project):
    *lines, late = project.run(SERVER).stderr.splitlines(keepends=True)
    ready = "".join(lines)
    assert events_in(ready + late) == ["hooks.ready", "hook.fired"]
    assert "plus" in records_in(ready)[0]["verdict"].partition("Not fired yet: ")[2]
    assert report(ready, "--require", "plus").exit_code == 1
    assert report(ready + late, "--require", "plus").stdout.startswith("Active hooks: plus.")


def test_a_hook_that_fires_outside_the_workers_is_shown_once(project):
    output = project.run(SERVER.replace('runtime.engine.log.identity["rank"] = 0', "toy.core.f(1)")).stderr
    assert events_in(output) == ["hook.fired", "hooks.ready"]
    assert report(output.splitlines()[0], "--require", "plus").exit_code == 0


def test_a_failure_is_on_the_console_and_in_the_verdict(project):
    project.configure(ADD_100, hook("gone", ("toy.core:g", "wrap", "double")))
    output = project.run(SERVER, WARM_UP="1").stderr
    assert events_in(output) == ["hook.failed", "hooks.ready"]
    for log in output, output.partition("\n")[2]:
        assert report(log).exit_code == 0
        result = report(log, "--strict")
        assert result.exit_code == 1 and "gone failed" in result.stderr
        assert "Failed: gone." in " ".join(result.stdout.split())


FIRED = line("hook.fired", hook="mine", rank=0)


@pytest.mark.parametrize(
    ("log", "verdict", "code"),
    [
        (FIRED + line("hook.skipped", hook="mine", reason="BF16", layers=2), "Active hooks: mine.", 0),
        (
            line("hook.fired", hook="lifecycle") + line("hook.skipped", hook="mine", reason="BF16"),
            "No hook is active, so this server runs as stock vLLM.",
            0,
        ),
        (
            FIRED + line("hook.failed", level="error", hook="mine", reason="it raised", layer="a"),
            "Active hooks: mine. Failed: mine.",
            1,
        ),
        (
            line("hook.skipped", level="warning", hook="mine", reason="5% off", layer="a"),
            "No hook is active, so this server runs as stock vLLM. Failed: mine.",
            1,
        ),
        (
            FIRED + line("hook.summary", 11, hook="mine", state="failed"),
            "Active hooks: mine. Failed: mine.",
            1,
        ),
        (FIRED + line("hooks.ready", active="mine", processes=[1]), "Active hooks: mine.", 0),
    ],
)
def test_a_log_without_a_whole_verdict_gets_one(log, verdict, code):
    result = report(log, "--strict")
    assert (result.stdout.splitlines()[0], result.exit_code) == (verdict, code)
    assert json.loads(report(log, "--json").stdout)["verdict"] == verdict


@pytest.mark.parametrize(("state", "code"), [("skipped", 0), ("applied", 1)])
def test_the_verdict_alone_tells_the_ranks_apart(state, code):
    processes = [
        {"rank": 0, "pid": 20, "host": "box", "states": {}},
        {"rank": 1, "pid": 21, "host": "other", "states": {"mine": state}},
    ]
    log = line("hooks.ready", active=["mine"], failed={}, inactive={"idle": "BF16"}, processes=processes)
    result = report(log, "--require", "mine")
    assert result.exit_code == code and "rank 1, pid 21 on other" in result.stdout
    assert "idle is not active: BF16" in result.stdout
