"""Every way of starting a child."""

import os
import shutil
import sys

import pytest
from toy_project import ROOT, hook


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_and_grandchildren_see_each_hook_once(project, method):
    project.run(f"""
        import multiprocessing
        from toy.core import f

        def work(depth):
            assert f(1) == 102
            if depth:
                child = multiprocessing.get_context("{method}").Process(target=work, args=(depth - 1,))
                child.start()
                child.join()
                assert child.exitcode == 0

        if __name__ == "__main__":
            work(2)
    """)
    fired = project.events("hook.fired", hook="plus")
    assert len(fired) == len({record["pid"] for record in fired}) == 3
    assert len({record["run_id"] for record in project.events()}) == 1
    summaries = project.events("hook.summary", hook="plus", state="fired")
    assert [record["calls"] for record in summaries] == [{"toy.core:f": 1}] * 3


def test_a_child_in_another_directory_is_hooked(project):
    project.configure(hook("plus", ("toy.core:f", "wrap", "add_100"), options={"out": ""}, paths=["out"]))
    child = "import radiance_hooks, toy.core; print(toy.core.f(1), radiance_hooks.options('plus')['out'])"
    done = project.run(
        f"""
        import subprocess, sys, toy.core
        subprocess.run([sys.executable, "-c", {child!r}], cwd="lib/toy", check=True)
        """,
        PYTHONPATH=f"{os.path.relpath(ROOT / 'sitecustomize', project.folder)}:{project.folder}/lib",
        RADIANCE_HOOKS_CONFIG="conf/hooks.toml",
        RADIANCE_LOG="events.jsonl",
        RADIANCE_HOOK_PLUS__OUT="results",
    )
    assert done.stdout == f"102 {project.folder}/results\n"
    assert project.events("hook.fired")


def test_variables_that_arrive_after_start_up_count(project):
    project.configure(
        hook("plus", ("toy.core:f", "wrap", "add_100"), enabled=False),
        hook("m", ("toy.core", "call", "mark")),
    )
    project.run(
        f"""
        import os
        os.environ["RADIANCE_HOOKS_CONFIG"] = {str(project.config)!r}
        import toy.core
        from toy.core import f
        assert f(1) == 2

        from radiance_hooks.boot import vllm_plugin
        os.environ["RADIANCE_HOOK_PLUS"] = "1"
        vllm_plugin()
        vllm_plugin()
        assert f(1) == 102 and toy.core.marks == 1
        """,
        RADIANCE_HOOKS_CONFIG=None,
    )


PLUGIN = """
    from importlib.metadata import entry_points
    from toy.core import f
    for _ in range(2):
        entry_points(group="vllm.general_plugins")["radiance_hooks"].load()()
    print(f(1))
"""


def test_the_plugin_is_a_second_idempotent_way_in(project):
    assert project.run(PLUGIN, shim=False, RADIANCE_HOOKS="1").stdout == "102\n"
    assert project.run(PLUGIN, RADIANCE_HOOKS="1").stdout == "102\n"
    assert len(project.events("hook.applied")) == 2


def test_the_plugin_alone_changes_nothing_and_warns_of_idle_switches(project):
    quiet = project.run(PLUGIN, shim=False, RADIANCE_HOOKS_CONFIG=None, RADIANCE_LOG=None)
    assert (quiet.stdout, quiet.stderr) == ("2\n", "")
    warned = project.run(PLUGIN, shim=False)
    assert warned.stdout == "2\n"
    assert "RADIANCE_HOOKS_CONFIG" in project.events("hooks.inactive")[0]["variables"]
    assert "not installed" in project.run(PLUGIN, shim=False, code=1, RADIANCE_REQUIRE="plus").stderr


def test_a_read_only_checkout_that_is_not_installed_works(project):
    checkout = project.folder / "checkout"
    for name in ("radiance_hooks", "kernels", "sitecustomize"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "hooks.toml", checkout)
    source = f"""
        import importlib.util, os, sys

        def refuse_writes(event, args):  # permissions would not stop root
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) or event == "os.mkdir"
            if writes and str(args[0]).startswith({str(checkout)!r}):
                raise PermissionError(args[0])

        sys.addaudithook(refuse_writes)
        import radiance_hooks, toy.core
        assert toy.core.f(1) == 102
        for name in ("radiance_hooks", "radiance_kernels"):
            assert importlib.util.find_spec(name).origin.startswith({str(checkout)!r})
        assert {str(checkout)!r} not in sys.path
    """
    path = f"{checkout}/sitecustomize:{project.folder}/lib"
    project.call(sys.executable, project.write("main.py", source), PYTHONPATH=path)


def test_a_replaced_constant_has_fired_in_a_forked_child_too(project):
    project.configure(
        hook("limit", ("toy.core:LIMIT", "replace", "SEVEN")), hook("plus", ("toy.core:f", "wrap", "add_100"))
    )
    project.run("""
        import os, radiance_hooks, toy.core

        toy.core.f(1)
        if os.fork() == 0:
            states = [radiance_hooks.status()[name].state for name in ("limit", "plus")]
            os._exit(states != ["fired", "applied"])
        assert os.wait()[1] == 0
    """)


def test_switched_off_it_needs_none_of_its_dependencies(project):
    source = "import sys; sys.modules['structlog'] = None; from toy.core import f; assert f(1) == 2"
    project.run(source, RADIANCE_HOOKS="0")
