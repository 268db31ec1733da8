"""list, path, run and init."""

import json
import re
import sys

import pytest
from toy_project import ROOT, hook

from radiance_hooks.engine import config


def test_list_says_what_decided_each_hook(project):
    project.configure(hook("plus", ("toy.core:f", "wrap", "add_100"), summary="[bold]as typed[/x] \x1b[2J"))
    listed = {
        h["name"]: h for h in json.loads(project.cli("list", "--json", RADIANCE_FUSED_NORM_QUANT="0").stdout)
    }
    assert [
        (listed[name]["enabled"], listed[name]["decided_by"])
        for name in ("plus", "fused_quant", "attn_quant")
    ] == [
        (True, str(project.config)),
        (False, "RADIANCE_FUSED_NORM_QUANT"),
        ("auto", str(config.BUNDLED)),
    ]
    table = project.cli("list", RADIANCE_HOOK_COMPILE_KEY="0").stdout
    assert re.search(r"compile_key +off +RADIANCE_HOOK_COMPILE_KEY", table)
    assert r"[bold]as typed[/x] \x1b[2J" in table and "it needs compile_key" in table


def test_a_broken_switch_is_one_line_and_exit_code_2(project):
    for command in (["list"], ["run", "--", "true"], ["demo"]):
        done = project.cli(*command, code=2, RADIANCE_HOOK_PLSU="1")
        assert done.stdout == "" and done.stderr.endswith("The nearest valid name is 'RADIANCE_HOOK_PLUS'.\n")


def test_run_hooks_any_command_and_passes_its_arguments_and_exit_code(project):
    source = "import sys, toy.core; print(toy.core.f(1), sys.argv[1:]); sys.exit(7)"
    done = project.cli("run", "--", sys.executable, "-c", source, "--json", "$HOME; x", shim=False, code=7)
    assert done.stdout == "102 ['--json', '$HOME; x']\n"
    assert "no-such-command" in project.cli("run", "no-such-command", code=127).stderr


def test_path_prints_the_shims_folder(project):
    assert project.cli("path").stdout == f"{ROOT / 'sitecustomize'}\n"


def test_init_names_a_package_whose_hooks_are_broken(project):
    project.write("lib/gone-1.dist-info/METADATA", "Name: gone\nVersion: 1\n")
    project.write("lib/gone-1.dist-info/entry_points.txt", "[radiance_hooks]\ngone = gone\n")
    assert project.cli("init", code=2).stderr.endswith("there is no package 'gone'\n")
    assert not (project.folder / "radiance.toml").exists()


def test_init_writes_the_defaults_and_never_overwrites(project):
    project.cli("init")
    file = project.folder / "radiance.toml"
    starter = file.read_text()
    assert config.load({"RADIANCE_HOOKS_CONFIG": str(file)}).hooks == config.load({}).hooks
    file.write_text(uncommented := re.sub(r"(?m)^# (?=\[|[\w.]+ = )", "", starter))
    hooks = config.load({"RADIANCE_HOOKS_CONFIG": str(file)}).hooks
    assert hooks == {**config.load({}).hooks, "my_hook": hooks["my_hook"]}
    assert "File exists" in project.cli("init", code=2).stderr
    assert file.read_text() == uncommented


@pytest.mark.parametrize("command", ["path", "--version", "init new.toml", "report events.jsonl"])
def test_a_full_standard_output_is_one_line_of_error(project, command):
    project.run("import toy.core")
    done = project.call(
        "sh", "-c", f'"$0" -m radiance_hooks {command} >/dev/full', sys.executable, code=2, shim=False
    )
    assert done.stderr == "radiance-hooks: cannot write to standard output: No space left on device\n"
