"""vLLM releases that we have not tested. The source is the installed vLLM's, under another number."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
from toy_project import hook

from radiance_hooks.engine import config, records, versions

STATES = """
    import json, radiance_hooks
    print(json.dumps({name: [s.state, s.reason] for name, s in radiance_hooks.status().items()}))
"""
BOUND = [name for name, found in config.load({}).hooks.items() if found.requires and found.enabled]
TRY = {"RADIANCE_UNTESTED_VLLM": "1"}


def numbered(project, version):
    metadata = project.write(f"next/vllm-{version}.dist-info/METADATA", f"Name: vllm\nVersion: {version}\n")
    return {"path": [metadata.parent.parent]}


def states(project, **environment):
    return json.loads(project.run(STATES, **environment).stdout)


@pytest.mark.parametrize(
    ("version", "nearest"),
    [
        *((version, None) for version in ("0.29.0", "0.35.4", "0.35.0+cu129", "0.35.1.dev7+g1a2b")),
        *(
            (version, "0.35.0")
            for version in ("0.36.0", "0.36.0.dev1", "1.0", "0.1.dev1+g1a2b", "0.0.0", "dev")
        ),
        ("0.28.2", "0.29.0"),
    ],
)
def test_the_nearest_supported_release(version, nearest):
    assert versions.nearest_supported(version) == nearest


@pytest.mark.parametrize("version", ["0.36.0", "0.1.dev1"])
def test_the_hooks_are_off_with_a_warning_that_names_the_remedy(project, version):
    found = states(project, **numbered(project, version))
    assert {found[name][0] for name in BOUND} == {"skipped"}
    skips = project.events("hook.skipped", level="warning")
    assert {record["hook"] for record in skips} == set(BOUND)
    [warning] = project.events("vllm.untested", level="warning", vllm=version)
    assert all("Set RADIANCE_UNTESTED_VLLM=1" in record["reason"] for record in (warning, *skips))


def test_the_console_has_one_warning_for_all_hooks_and_processes(project):
    project.write("next/vllm/__init__.py", "")
    source = """
        import subprocess, sys, vllm
        subprocess.run([sys.executable, "-c", "import vllm"], check=True)
    """
    project.write(
        "conf/hooks.toml", '[hooks.lifecycle]\npatch = [{ target = "toy.core", call = "my_hooks:mark" }]'
    )
    done = project.run(source, **numbered(project, "0.36.0"))
    shown = [records.parse(line) for line in done.stderr.splitlines()]
    assert [r["event"] for r in shown if r.get("hook") != "compile_key"] == ["vllm.untested"]
    assert len({record["pid"] for record in project.events("hook.skipped", untested=True)}) == 2


@pytest.mark.parametrize(
    ("version", "warnings"), [("0.35.1.dev7+g1a2b", 1), ("0.35.0rc1", 1), ("0.35.0+cu129", 0)]
)
def test_a_nightly_keeps_its_hooks_and_is_called_untested(project, version, warnings):
    found = states(project, **numbered(project, version))
    assert {found[name][0] for name in BOUND} == {"waiting"}
    assert len(project.events("vllm.untested", level="warning")) == warnings


def test_the_switch_changes_nothing_on_a_tested_release(project):
    found = states(project, **numbered(project, "0.34.0"), **TRY)
    assert found["fp8_gemm"] == ["skipped", "requires vllm>=0.35,<0.36, and vllm is 0.34.0"]
    assert not project.events("vllm.untested") and not project.events("hook.skipped", level="warning")


def test_a_source_build_gets_the_patches_of_the_newest_release(project):
    def variants():
        return {(r["hook"], r["target"]) for r in project.events("hook.skipped", variant=True)}

    tested, expected = states(project), variants()
    project.log.unlink()
    assert states(project, **numbered(project, "0.1.dev1"), **TRY) == tested
    assert variants() == expected and expected


def test_only_the_hooks_that_pass_doctors_checks_are_tried(project):
    installed, copy = Path(importlib.util.find_spec("vllm").origin).parent, project.folder / "next" / "vllm"
    shutil.copytree(installed, copy, copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__"))
    changed = copy / "v1/worker/gpu/block_table.py"
    source = changed.read_text()
    changed.unlink()
    changed.write_text(source.replace("def gather_block_tables(", "def collect_block_tables("))
    toy = ("toy.core:f", "wrap", "double")
    project.configure(
        hook("for_next", (*toy, {"requires": ["vllm>=0.36"]}), requires=["vllm>=0.35"]),
        hook("for_old", toy, requires=["vllm<0.33"]),
    )
    environment = numbered(project, "0.36.0") | TRY
    found = states(project, **environment)
    assert [name for name in BOUND if found[name][0] != "waiting"] == ["lean_step"]
    [skip] = project.events("hook.skipped", level="warning", hook="lean_step")
    assert "gather_block_tables does not exist" in skip["reason"]
    assert found["for_next"] == ["waiting", None]
    assert found["for_old"] == ["skipped", "requires vllm<0.33, and vllm is 0.36.0"]
    findings = json.loads(project.cli("doctor", "--json", code=1, **environment).stdout)["findings"]
    assert {finding["check"] for finding in findings if finding["status"] == "error"} == {"lean_step"}
    listed = json.loads(project.cli("list", "--json", **environment).stdout)
    assert [found["name"] for found in listed if found["stands_down"]] == ["for_old"]
