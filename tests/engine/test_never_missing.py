"""Any module can be a target, and no launcher, finder or cleared environment loses a hook in silence."""

import sys

import pytest
from toy_project import ADD_100, OPENTELEMETRY, RUN, hook

from radiance_hooks import boot
from radiance_hooks.engine import finder

CHECK = "from toy.core import f; print(f(1))"
COUNTING = """
    calls = []

    def count(wrapped, instance, args, kwargs):
        calls.append(1)
        return wrapped(*args, **kwargs)
"""


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("logging:Logger.info", "import asyncio, logging; logging.getLogger().info('')"),
        ("json:dumps", "from json import dumps; dumps(1)"),
        ("os:write", "import os; os.write(1, b'')"),
        ("email.utils:quote", "import email.message; email.utils.quote('')"),
        ("structlog:get_logger", "import structlog; structlog.get_logger()"),
        ("rich.console:Console.print", "import rich.console; rich.console.Console().print()"),
    ],
)
def test_what_the_engine_uses_can_be_a_target_and_only_the_programs_calls_count(project, target, source):
    project.write("conf/counting.py", COUNTING)
    project.configure(hook("mine", (target, "wrap", "counting:count")))
    project.run(f"{source}; import counting; assert counting.calls == [1]", RADIANCE_STRICT="1")
    assert project.events("hook.summary", hook="mine")[0]["calls"] == {target: 1}


def test_the_finder_knows_every_library_that_the_engine_imports(project):
    source = "import sys; before = set(sys.modules); import toy.core; print(*set(sys.modules) - before)"
    packages = {name.partition(".")[0] for name in project.run(source).stdout.split()}
    others = {name for name in packages - sys.stdlib_module_names if not name.startswith("_")}
    assert "structlog" in others and others - {"radiance_hooks", "toy", "my_hooks"} <= finder.LIBRARIES


@pytest.mark.parametrize("ours_first", [True, False])
def test_opentelemetry_and_we_both_reach_every_generation(project, ours_first):
    main = project.write(
        "main.py",
        """
        import subprocess, sys, toy.core

        print(toy.core.f(1), "opentelemetry.instrumentation.auto_instrumentation" in sys.modules, flush=True)
        if len(sys.argv) < 2:
            subprocess.run([sys.executable, __file__, "child"], check=True)
        """,
    )
    launchers = (*RUN, *OPENTELEMETRY) if ours_first else (*OPENTELEMETRY, *RUN)
    assert project.call(*launchers, sys.executable, main, shim=False).stdout == "102 True\n" * 2


def test_a_launcher_that_hands_over_an_environment_of_its_own_keeps_the_hooks(project):
    other = project.write("other/sitecustomize.py", "print('other')")
    done = project.run(f"""
        import os, sys
        path = "{other.parent}:" + os.environ["PYTHONPATH"]
        os.execvpe(sys.executable, [sys.executable, "-c", {CHECK!r}], os.environ | dict(PYTHONPATH=path))
    """)
    assert done.stdout == "other\n102\n"


def test_a_hidden_sitecustomize_that_replaces_the_path_leaves_children_hooked(project):
    other = project.write(
        "other/sitecustomize.py", f"import os; os.environ['PYTHONPATH'] = '{project.folder}/lib'"
    )
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHECK!r}])"
    assert project.run(child, path=[other.parent]).stdout == "102\n"


PLUGIN = "import radiance_hooks.boot as boot; boot.vllm_plugin();"


def test_the_plugin_steps_in_for_a_hidden_shim_and_mends_the_path(project):
    other = project.write("other/sitecustomize.py", "")
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHECK!r}])"
    path = f"{other.parent}:{boot.shim_folder()}:{project.folder}/lib"
    assert project.run(f"{PLUGIN} {CHECK}; {child}", PYTHONPATH=path).stdout == "102\n102\n"
    assert [str(other) in record["reason"] for record in project.events("hooks.late")] == [True]


def test_a_child_that_lost_the_shim_is_hooked_or_says_so(project):
    dropping = ("env", f"PYTHONPATH={project.folder}/lib", sys.executable, "-c", PLUGIN + CHECK)
    assert project.call(*RUN, *dropping).stdout == "102\n"
    lost = {"RADIANCE_HOOKS_CONFIG": None, "RADIANCE_LOG": None, "RADIANCE_RUN_ID": "r1"}
    assert "hooks.inactive" in project.call(*dropping, **lost).stderr


@pytest.mark.parametrize(
    "meddling",
    [
        "sys.meta_path.insert(0, PathFinder)",
        "sys.meta_path = [PathFinder, *sys.meta_path[1:]]",
        "sys.meta_path.insert(0, Asking())",
    ],
)
def test_a_later_finder_does_not_hide_ours(project, meddling):
    project.configure(ADD_100, hook("once", ("toy.core", "call", "mark")))
    project.run(f"""
        import sys
        from importlib.machinery import PathFinder

        class Asking:
            def find_spec(self, *arguments):
                return next(filter(None, (finder.find_spec(*arguments) for finder in sys.meta_path[1:])), None)

        {meddling}
        first = sys.meta_path[0]
        import toy.core
        assert (toy.core.f(1), toy.core.marks) == (102, 1) and sys.meta_path[0] is first
    """)


def test_a_module_loaded_by_hand_is_said_to_be_unpatched(project):
    project.run("""
        import importlib.util, sys, toy
        spec = importlib.util.spec_from_file_location("toy.core", "lib/toy/core.py")
        sys.modules["toy.core"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["toy.core"])
    """)
    assert (
        "not patched: toy.core" in project.events("hook.summary", hook="plus", level="warning")[0]["reason"]
    )


@pytest.mark.parametrize("started", ["import toy", ""])
def test_clearing_the_environment_changes_nothing(project, started):
    project.configure(ADD_100, hook("off", ("toy.core:f", "wrap", "double")))
    source = f"""
        import os
        from unittest import mock
        {started}
        with mock.patch.dict(os.environ, clear=True):
            import toy.core
            {PLUGIN}
            assert toy.core.f(1) == 102
        assert toy.core.f(1) == 102
    """
    project.run(source, RADIANCE_HOOK_OFF="0")
    assert project.events("hook.fired", hook="plus")
    assert len({record["run_id"] for record in project.events()}) == 1
