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
