"""What is logged, and where."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_project import ADD_100, hook

from radiance_hooks.engine import records

CHECK = "from toy.core import f; print(f(1) + f(2))"


def test_applied_fired_and_summary(project):
    project.write("lib/toy/idle.py", "def f(): ...")
    idle = ("toy.idle:f", "wrap", "double")
    project.configure(
        ADD_100, hook("unused", ("toy.core:Thing.method", "wrap", "double")), hook("unseen", idle)
    )
    project.run(CHECK)
    assert all({"event", "run_id", "host", "pid", "timestamp"} <= set(record) for record in project.events())
    assert [r["event"] for r in project.events(hook="plus")] == ["hook.applied", "hook.fired", "hook.summary"]
    summaries = {record["hook"]: record for record in project.events("hook.summary")}
    assert {name: (record["state"], record["level"]) for name, record in summaries.items()} == {
        "plus": ("fired", "info"),
        "unused": ("applied", "warning"),
        "unseen": ("waiting", "warning"),
    }
    assert summaries["plus"]["calls"] == {"toy.core:f": 2}
    assert "toy.idle" in summaries["unseen"]["reason"]


@pytest.mark.parametrize(("level", "form"), [("DEBUG", "json"), ("info", "console"), ("error", "json")])
def test_stdout_and_the_hosts_logging_are_untouched(project, level, form):
    done = project.run(
        """
        import logging, structlog
        structlog.configure(processors=[lambda *_: 1 / 0])
        before = structlog.get_config(), list(logging.root.handlers), logging.root.level
        from toy.core import f
        print(f(1), end="")
        assert before == (structlog.get_config(), list(logging.root.handlers), logging.root.level)
        """,
        RADIANCE_LOG_LEVEL=level,
        RADIANCE_LOG_FORMAT=form,
    )
    assert done.stdout == "102"
    shown = list(map(json.loads if form == "json" else records.parse, done.stderr.splitlines()))
    assert project.events("hook.fired")
    assert shown == ([] if level == "error" else project.events())


@pytest.mark.parametrize("log", ["/dev/full", "conf", "main.py/events.jsonl"])
def test_an_unwritable_log_warns_once(project, log):
    done = project.run(CHECK, RADIANCE_LOG=log)
    assert done.stdout == "205\n"
    assert done.stderr.count("log.unwritable") == 1
    assert "hook.fired" in done.stderr


@pytest.mark.parametrize("name", ["level", "event", "method_name", "pid"])
def test_a_hooks_field_may_have_any_name_and_displaces_none_of_ours(project, name):
    project.run(f"""
        import radiance_hooks, toy.core
        radiance_hooks.fired("plus", site="mine", **{{{name!r}: "x"}})
        radiance_hooks.skipped("plus", "why", **{{{name!r}: "x"}})
    """)
    [applied] = project.events("hook.applied")
    for event in ("hook.fired", "hook.skipped"):
        [record] = project.events(event, hook="plus")
        assert record[name] == (event if name == "event" else applied.get(name, "x"))


def test_a_variable_that_nothing_reads_is_named(project):
    project.run(CHECK, RADIANCE_STRCT="1")
    assert project.events("config.ignored")[0]["variables"] == ["RADIANCE_STRCT"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text() | st.sampled_from(["true", "1", '{"a": 1}', "x pid=7", "[radiance] a b c", "\x1b[2J"]))
def test_any_text_stays_one_printable_line_and_reads_back(text):
    record = {"timestamp": "t", "level": "info", "event": "hook.skipped", "reason": text, "calls": {text: 1}}
    record |= {"pid": 1, "run_id": "r1", "host": "9-host"}
    for line in (records.to_console(record), records.to_json(record)):
        assert line.replace("\x7f", "").isprintable()
        assert records.parse(f"\x1b[0;36m(Worker_TP0 pid=5)\x1b[0m {line}") == record


def test_a_report_never_raises_and_the_log_stays_strict_json(project):
    done = project.run("""
        import radiance_hooks, toy.core

        class Broken:
            def __repr__(self): raise ValueError

        circle = []
        circle.append(circle)
        fields = {"keys": {(1, 2): 3}, "loss": float("nan"), "circle": circle, "broken": Broken(), "big": 10**5000}
        fields |= {"hook": "x", "self": 1, "rank": 3, "two\\nlines": "\\ud800", "site": ["a"]}
        radiance_hooks.fired("plus", **fields)
        radiance_hooks.skipped("plus", Broken(), **fields, reason="other")
        radiance_hooks.fired(hook="plus", site="named")
        radiance_hooks.skipped(hook="plus", reason="named")
        radiance_hooks.fired("pluss")
    """)
    written = [json.loads(line, parse_constant=pytest.fail) for line in project.log.read_text().splitlines()]
    assert list(map(records.parse, done.stderr.splitlines())) == written
    first, named = project.events("hook.fired", hook="plus")
    assert (first["keys"], first["loss"], first["self"], named["site"]) == ({"(1, 2)": 3}, "nan", 1, "named")
    assert "rank" not in first
    assert [record["reason"] for record in project.events("hook.skipped", hook="plus")] == [
        "<Broken>",
        "named",
    ]
    assert "'plus'" in project.events("report.ignored")[0]["reason"]


def test_the_log_catches_up_after_a_full_disk(project):
    project.run("""
        import os, resource, radiance_hooks, toy.core

        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(os.environ["RADIANCE_LOG"]) + 30, usual[1]))
        toy.core.f(1)
        radiance_hooks.skipped("plus", "while it is full")
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    """)
    torn, *after = project.log.read_text().splitlines()[-5:]
    assert len(torn) == 30
    events = [json.loads(line)["event"] for line in after]
    assert events == ["hook.fired", "log.unwritable", "hook.skipped", "hook.summary"]
