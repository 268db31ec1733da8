"""The failure rules."""

import pytest
from toy_project import ADD_100, hook

GOOD = ("toy.core:f", "wrap", "add_100")


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        (("toy.core:Thing.methd", "wrap", "double"), "nearest valid name is 'method'"),
        (("toy.core:nothing", "replace", "negate"), "no attribute 'nothing'"),
        (("toy.core:Thing.inherited", "add", "method"), "already exists"),
        (("toy.core:Thing", "wrap", "double"), "is a class"),
        (("toy.core:LIMIT", "wrap", "double"), "not a function"),
        (("toy.core:Thing.method", "wrap", "SEVEN"), "not callable"),
        (("toy.core:Thing.method", "wrap", "no_such_module:f"), "No module named 'no_such_module'"),
        (("toy.kore:f", "wrap", "double"), "there is no module toy.kore"),
        (("toy.core", "call", "yes"), "TypeError"),
        (("toy.core:LIMIT.__class__.bit_length", "wrap", "double"), "cannot be patched"),
        (("toy.core:LIMIT.bit_length", "wrap", "double"), "takes no attributes of its own"),
        (("toy.core:Thing.mro", "wrap", "double"), "belongs to the metaclass"),
    ],
)
def test_a_hook_that_cannot_be_applied_is_taken_back(project, patch, reason):
    project.configure(hook("bad", GOOD, patch), hook("other", ("toy.core:Thing.static", "wrap", "double")))
    project.run("""
        from toy.core import Thing, f
        assert f(1) == 2 and not hasattr(f, "__wrapped__") and Thing.static(1) == 4
    """)
    [failure] = project.events("hook.failed")
    assert (failure["hook"], failure["target"]) == ("bad", patch[0])
    assert reason in failure["reason"]


def test_a_second_owner_fails_and_names_the_first(project):
    patch = ("toy.core:f", "replace", "negate")
    project.configure(hook("first", patch), hook("second", patch))
    assert project.run("from toy.core import f; print(f(1))").stdout == "-1\n"
    assert "'first' already owns" in project.events("hook.failed", hook="second")[0]["reason"]


@pytest.fixture
def fails_in_second_module(project):
    project.write("lib/toy/second.py", "")
    project.configure(hook("bad", GOOD, ("toy.second:f", "wrap", "double")))
    return project


def test_a_late_failure_restores_aliases_and_saved_references(fails_in_second_module):
    fails_in_second_module.run("""
        from toy.core import f
        saved = [f]
        import toy.second
        assert not hasattr(f, "__wrapped__") and saved[0](1) == 2
    """)


@pytest.mark.parametrize(
    ("source", "variables", "message"),
    [
        ("import toy.core, toy.second", {"RADIANCE_STRICT": "Yes"}, "RADIANCE_STRICT"),
        ("import toy.core, toy.second", {"RADIANCE_REQUIRE": "bad"}, "RADIANCE_REQUIRE"),
        ("import toy.core; toy.core.f(1); import toy.second", {}, "already in use"),
    ],
)
def test_a_failure_that_stops_the_process(fails_in_second_module, source, variables, message):
    done = fails_in_second_module.run(source, code=1, **variables)
    assert message in done.stderr.partition("errors.HookError: ")[2].splitlines()[0]


def test_a_required_hook_that_is_off_stops_at_once(project):
    done = project.run("import toy.core", code=1, RADIANCE_REQUIRE="plus", RADIANCE_HOOK_PLUS="off")
    assert "switched off by RADIANCE_HOOK_PLUS" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("broken", [ADD_100 + "oops = [", ADD_100.replace("wrap", "warp")])
def test_a_broken_config_stops_only_those_who_import_a_target(project, broken):
    project.configure(broken)
    unaffected = project.run("import json; print(1)")
    assert (unaffected.stdout, unaffected.stderr) == ("1\n", "")
    for module in ("toy.core", "vllm"):
        assert str(project.config) in project.run(f"import {module}", code=1).stderr.splitlines()[-1]


def test_graph_hooks_stand_down_without_compile_key(project):
    project.configure(ADD_100, hook("eager", ("toy.core:f", "wrap", "double"), affects_graph=False))
    assert project.run("from toy.core import f; print(f(1))", RADIANCE_HOOK_COMPILE_KEY="0").stdout == "4\n"
    assert "needs compile_key" in project.events("hook.skipped", hook="plus")[0]["reason"]


@pytest.mark.parametrize("mistake", ["from json import gone", "import json; json.loads('')", "def f(:"])
def test_a_failure_names_the_file_and_line_in_the_hooks_code(project, mistake):
    helper = project.write("conf/helper.py", f"\n\n{mistake}")
    project.write("conf/stale.py", "import helper")
    project.configure(hook("stale", ("toy.core:f", "wrap", "stale:f")))
    project.run("import toy.core")
    [failure] = project.events("hook.failed")
    assert (failure["file"], failure["line"]) == (str(helper), 3)
    assert failure["reason"].endswith(f"({helper}, line 3)")
