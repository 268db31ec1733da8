"""install(), uninstall(), status(), options() and the pytest fixture."""

import sys

import pytest
from toy_project import ADD_100, hook

import radiance_hooks

PLAIN = {"shim": False, "RADIANCE_HOOKS_CONFIG": None}


def test_late_installation_and_removal(project):
    project.write("lib/toy/before.py", "from toy.core import f, f as renamed")
    project.write("lib/toy/after.py", "from toy.core import f")
    project.configure(
        hook(
            "plus",
            *((f"toy.core:{name}", "wrap", "add_100") for name in ("f", "Thing.static", "Thing.inherited")),
            ("toy.core:Thing.extra", "add", "method"),
            ("toy.core:Thing.build", "replace", "method"),
            options={"limit": 3},
        )
    )
    project.run(
        """
        import os, sys, radiance_hooks, toy.before, toy.core
        from toy.core import Thing

        def snapshot():
            return toy.core.f, dict(vars(Thing)), dict(os.environ), list(sys.meta_path)

        original = snapshot()
        for _ in range(2):
            assert radiance_hooks.status() == {}
            radiance_hooks.install("conf/hooks.toml")
            assert radiance_hooks.install("conf/hooks.toml")["plus"].state == "applied"
            import toy.after
            assert toy.before.f(1) == toy.before.renamed(1) == toy.after.f(1) == Thing().inherited(1) == 102
            status = radiance_hooks.status()["plus"]
            assert (status.state, status.calls["toy.core:f"], len(status.targets)) == ("fired", 3, 5)
            assert radiance_hooks.options("plus") == {"limit": 5}
            radiance_hooks.uninstall()
            assert snapshot() == original
            assert toy.before.f is toy.before.renamed is toy.after.f is original[0]
        """,
        RADIANCE_HOOK_PLUS__LIMIT="5",
        **PLAIN,
    )


def test_removal_leaves_a_foreign_patch_in_place(project):
    project.run("""
        import radiance_hooks, toy.core
        ours = toy.core.f
        toy.core.f = theirs = lambda x: -ours(x)
        assert toy.core.f(1) == -102
        radiance_hooks.uninstall()
        assert toy.core.f is theirs and toy.core.f(1) == -2
    """)


def test_installation_from_inside_the_import_of_a_target(project):
    project.write(
        "lib/toy/core.py", "import radiance_hooks\nradiance_hooks.install()\ndef f(x): return x + 1"
    )
    assert project.run("from toy.core import f; print(f(1))", shim=False).stdout == "102\n"


def test_a_broken_config_changes_nothing(tmp_path):
    with pytest.raises(radiance_hooks.ConfigError, match="No such file"):
        radiance_hooks.install(tmp_path / "absent.toml")
    assert radiance_hooks.status() == {}
    with pytest.raises(radiance_hooks.ConfigError, match="'fused_quant'"):
        radiance_hooks.options("fused_quand")


def test_the_fixture_for_hook_authors(project):
    project.write(
        "test_mine.py",
        f"""
        import pytest, toy.core

        def test_from_a_file(radiance):
            radiance.install("conf/hooks.toml")
            with pytest.raises(AssertionError, match="applied"):
                radiance.assert_fired("plus")
            assert toy.core.f(1) == 102
            radiance.assert_fired("plus")
            assert radiance.events("hook.fired", hook="plus")

        def test_from_text(radiance):
            radiance.install(text={ADD_100!r}, RADIANCE_HOOK_PLUS="0")
            assert radiance.events("hook.skipped", hook="plus")

        def test_nothing_is_left():
            assert toy.core.f(1) == 2
        """,
    )
    assert "3 passed" in project.call(sys.executable, "-m", "pytest", "test_mine.py", **PLAIN).stdout
