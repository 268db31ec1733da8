"""The four verbs, their order, and their conditions."""

from toy_project import ADD_100, hook


def test_wrap_keeps_each_kind_of_attribute(project):
    names = ("f", "fetch", "Thing.method", "Thing.static", "Thing.build", "Thing.size", "Thing.inherited")
    project.configure(hook("all", *((f"toy.core:{name}", "wrap", "describe") for name in names)))
    project.run("""
        import asyncio, inspect, pickle
        from toy.core import Base, Thing, f, fetch

        class Child(Thing): ...

        thing = Thing()
        assert f(1) == (None, (1,), 2) and f(x=1) == (None, (), 2)
        assert thing.method(1) == Thing.method(thing, 1) == (thing, (1,), 2)
        assert thing.static(1) == Thing.static(1) == (None, (1,), 2)
        assert Child.build(1) == (Child, (1,), ("Child", 2))
        assert thing.size == (thing, (), 1)
        assert thing.inherited(1) == (thing, (1,), 2) and Base().inherited(1) == 2
        assert inspect.iscoroutinefunction(fetch) and asyncio.run(asyncio.run(fetch(1))[2]) == 2
        assert type(f) is type(lambda: 0) and str(inspect.signature(f)) == "(x)"
        assert pickle.loads(pickle.dumps(f)) is f
    """)
    assert len(project.events("hook.applied")) == len(project.events("hook.fired")) == len(names)


def test_replace_add_and_call(project):
    project.write(
        "conf/port.py",
        """
        class Port:
            def method(self, x):
                return type(self).__name__, x

            @staticmethod
            def helper(x):
                return -x
        """,
    )
    project.configure(
        hook(
            "port",
            ("toy.core:f", "replace", "radiance_hooks:noop"),
            ("toy.core:LIMIT", "replace", "SEVEN"),
            ("toy.core:Thing.method", "replace", "port:Port.method"),
            ("toy.core:Thing.static", "replace", "negate"),
            ("toy.core:Thing.build", "replace", "method"),
            ("toy.core:Thing.extra", "add", "method"),
            ("toy.core:Thing.helper", "add", "port:Port.helper"),
            ("toy.core", "call", "mark"),
        )
    )
    project.run("""
        import toy.core, toy.core
        from toy.core import Thing

        assert toy.core.f(1) is None and toy.core.LIMIT == 7 and toy.core.marks == 1
        assert Thing().method(1) == ("Thing", 1)
        assert Thing().static(1) == Thing().helper(1) == -1
        assert Thing.build(1) == Thing().extra(1) == ("new", 1)
        assert type(vars(Thing)["static"]) is staticmethod and type(vars(Thing)["build"]) is classmethod
    """)
    assert len(project.events("hook.fired")) == 8


def test_after_is_outermost_and_replace_is_innermost(project):
    project.configure(
        hook("outer", ("toy.core:f", "wrap", "double"), after=["plus"]),
        ADD_100,
        hook("last", ("toy.core:f", "replace", "negate"), after=["outer"]),
    )
    assert project.run("from toy.core import f; print(f(1))").stdout == "198\n"


def test_a_subclass_sees_a_later_patch_of_its_base(project):
    project.configure(
        hook("child", ("toy.core:Thing.inherited", "wrap", "double")),
        hook("base", ("toy.core:Base.inherited", "wrap", "add_100")),
    )
    assert project.run("from toy.core import Thing; print(Thing().inherited(1))").stdout == "204\n"


def test_conditions_skip_with_their_reason(project):
    project.configure(
        hook("off", ("toy.core:f", "wrap", "double"), enabled=False),
        hook("old", ("toy.core:f", "wrap", "double"), requires=["wrapt<1"]),
        hook("absent", ("toy.core:f", "wrap", "double"), requires=["no-such-package"]),
        hook("never", ("toy.core:f", "wrap", "double"), when="my_hooks:no"),
        hook(
            "mixed",
            ("toy.core:f", "wrap", "add_100", {"when": "my_hooks:yes", "requires": ["wrapt>=2"]}),
            ("toy.core:gone", "wrap", "double", {"when": "my_hooks:no"}),
            ("toy.gone:f", "wrap", "double", {"requires": ["wrapt<1"]}),
        ),
    )
    done = project.run("""
        import sys, toy
        assert "my_hooks" not in sys.modules, "a predicate was asked before its target was imported"
        from toy.core import f
        print(f(1))
    """)
    assert done.stdout == "102\n"
    reasons = {record["hook"]: record["reason"] for record in project.events("hook.skipped")}
    assert reasons["off"] == f"switched off by {project.config}"
    assert "wrapt<1, and wrapt is 2." in reasons["old"]
    assert "not installed" in reasons["absent"]
    assert reasons["never"] == reasons["mixed"] == "my_hooks:no is false"


def test_an_exception_in_a_wrapper_propagates_and_the_original_runs_once(project):
    project.write(
        "conf/late.py", "def fail(wrapped, _, args, kwargs):\n    wrapped(*args)\n    raise KeyError"
    )
    project.write("lib/toy/side.py", "calls = []\ndef f():\n    calls.append(1)")
    project.configure(hook("late", ("toy.side:f", "wrap", "late:fail")))
    project.run("""
        import pytest, toy.side
        with pytest.raises(KeyError):
            toy.side.f()
        assert toy.side.calls == [1]
    """)
