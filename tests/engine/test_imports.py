"""Import behaviour, in real interpreters."""

import shutil
import sys

import pytest
from toy_project import ADD_100, ROOT, hook

CHECK = "from toy.core import f; print(f(1))"


def test_start_up_imports_next_to_nothing(project):
    source = "import sys; print(*sys.modules)"
    stock = project.call(sys.executable, "-c", source, shim=False).stdout.split()
    ours = project.call(sys.executable, "-c", source, RADIANCE_HOOKS_CONFIG=None).stdout.split()
    package = {
        "radiance_hooks",
        "radiance_hooks.boot",
        "radiance_hooks.engine",
        "radiance_hooks.engine.finder",
    }
    assert set(ours) - set(stock) - {"sitecustomize"} == package
    with_config = project.call(sys.executable, "-c", source).stdout.split()
    assert not {"wrapt", "structlog", "packaging", "importlib.abc", "my_hooks"} & set(with_config)


def test_no_config_is_read_from_the_working_directory(project):
    project.write("hooks.toml", ADD_100)
    project.write("radiance.toml", ADD_100)
    source = "import radiance_hooks; assert 'plus' not in radiance_hooks.status();" + CHECK
    assert project.run(source, RADIANCE_HOOKS_CONFIG=None).stdout == "2\n"


def test_the_master_switch_beats_everything(project):
    project.configure("not toml\n" + ADD_100)
    done = project.run(CHECK, RADIANCE_HOOKS="OFF", RADIANCE_HOOK_PLUS="1")
    assert (done.stdout, done.stderr, project.events()) == ("2\n", "", [])


@pytest.mark.parametrize("variables", [{}, {"RADIANCE_HOOKS": "0"}])
def test_the_hidden_sitecustomize_runs_once(project, variables):
    other = project.write("other/sitecustomize.py", "print('other'); VALUE = 5").parent
    second_copy = project.folder / "sitecustomize"
    shutil.copytree(ROOT / "sitecustomize", second_copy)
    done = project.run(
        "import sitecustomize; print(sitecustomize.VALUE)", path=[second_copy, other], **variables
    )
    assert done.stdout == "other\n5\n"


def test_the_hidden_sitecustomize_runs_when_ours_fails(project):
    other = project.write("other/sitecustomize.py", "print('other')").parent
    shutil.copytree(ROOT / "sitecustomize", project.folder / "broken/sitecustomize")
    project.write("broken/radiance_hooks/__init__.py", "raise ImportError('a broken install')")
    done = project.run("print('main')", PYTHONPATH=f"{project.folder}/broken/sitecustomize:{other}")
    assert done.stdout == "other\nmain\n"
    assert "a broken install" in done.stderr


def test_a_hooked_module_is_like_any_other(project):
    project.write("lib/toy/runs.py", "def f(): ...\nprint(__name__)")
    project.configure(ADD_100, hook("runs", ("toy.runs:f", "wrap", "double")))
    project.run("""
        import importlib, importlib.machinery, importlib.resources, importlib.util, inspect, sys

        real = importlib.machinery.SourceFileLoader
        assert isinstance(importlib.util.find_spec("toy.core").loader, real)
        import toy.core

        assert type(toy.core.__loader__) is type(toy.core.__spec__.loader) is type(toy.__loader__) is real
        assert "def f" in inspect.getsource(toy.core)
        assert (importlib.resources.files("toy") / "core.py").is_file()
        assert importlib.reload(toy.core).f(1) == 102
        del sys.modules["toy.core"]
        assert importlib.import_module("toy.core").f(1) == 102
    """)
    assert project.call(sys.executable, "-m", "toy.runs").stdout == "__main__\n"


def test_other_finders_still_work(project):
    shutil.make_archive(project.folder / "zipped", "zip", project.folder / "lib")
    project.run(
        "import sys; sys.path.insert(0, 'zipped.zip'); import toy.core as c; assert '.zip' in c.__file__;"
        + CHECK
    )
    done = project.run("""
        import wrapt
        wrapt.register_post_import_hook(lambda module: print("theirs"), "toy.core")
        from toy.core import f
        print(f(1))
    """)
    assert done.stdout == "theirs\n102\n"
    project.write("test_rewritten.py", "from toy.core import f\ndef test(): assert f(1) == 0")
    assert (
        "assert 102 == 0" in project.call(sys.executable, "-m", "pytest", "test_rewritten.py", code=1).stdout
    )


@pytest.mark.parametrize("first", ["toy.core", "patch"])
def test_a_replacement_may_import_its_target(project, first):
    project.write(
        "conf/patch.py",
        """
        import toy.core
        from toy.core import f as original

        class Fancy(toy.core.Thing): ...

        def f(x):
            return original(x) * 10
        """,
    )
    project.configure(
        hook("own", ("toy.core:f", "replace", "patch:f"), ("toy.core:g", "add", "patch:f")),
        hook("next", ("toy.core:g", "wrap", "add_100"), after=["own"]),
    )
    project.run(f"""
        import importlib.machinery, {first}, toy.core, patch
        assert (toy.core.f(1), toy.core.g(1)) == (20, 120)
        assert type(patch.__spec__) is importlib.machinery.ModuleSpec
    """)
    assert not project.events("hook.failed")


def test_a_circular_importer_reaches_the_wrapper(project):
    project.write("lib/toy/core.py", "def f(x): return x + 1\nimport toy.user")
    project.write("lib/toy/user.py", "from toy.core import f")
    assert project.run("import toy.core; print(toy.user.f(1))").stdout == "102\n"


def test_threads_import_targets_and_hook_code_at_once(project):
    count = 8
    for at in range(count):
        project.write(f"lib/toy/m{at}.py", "import time\ntime.sleep(0.02)\ndef f(x): return x + 1")
        project.write(
            f"conf/w{at}.py", f"import time\ntime.sleep(0.01)\nimport toy.m{at}\nfrom my_hooks import add_100"
        )
    project.configure(*(hook(f"h{at}", (f"toy.m{at}:f", "wrap", f"w{at}:add_100")) for at in range(count)))
    project.run(f"""
        import faulthandler, sys, threading
        faulthandler.dump_traceback_later(60, exit=True)
        sys.setswitchinterval(1e-5)
        names = [name for at in range({count}) for name in (f"toy.m{{at}}", f"w{{at}}", f"toy.m{{at}}")]
        done, finders = [], list(sys.meta_path)

        def load(name):
            __import__(name)
            done.append(finders[0] in sys.meta_path)

        threads = [threading.Thread(target=load, args=(name,)) for name in [*names, "structlog", "wrapt"]]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert done == [True] * len(threads)
        assert [sys.modules[f"toy.m{{at}}"].f(1) for at in range({count})] == [102] * {count}
    """)
