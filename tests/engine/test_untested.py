"""vLLM releases that we have not reviewed. The source is the installed vLLM's, under another number or with edits."""

import json

import pytest
from changed_vllm import FAR, NEWEST, NEXT, PATCH, Copy
from changed_vllm import numbered as write_number
from toy_project import hook

from radiance_hooks.engine import config, records, versions
from radiance_hooks.testing.releases import release_path

STATES = """
    import json, radiance_hooks
    print(json.dumps({name: [s.state, s.reason] for name, s in radiance_hooks.status().items()}))
"""
BOUND = [name for name, found in config.load({}).hooks.items() if found.requires and found.enabled]
TRY = {"RADIANCE_UNTESTED_VLLM": "1"}
BLOCK_TABLE, GATHER = "v1/worker/gpu/block_table.py", "BlockTables.gather_block_tables"
LAST_LINE = "return tuple(bt[:num_reqs_padded] for bt in"


def numbered(project, version):
    return {"path": [write_number(project.folder / "next", version)]}


def states(project, **environment):
    return json.loads(project.run(STATES, **environment).stdout)


def off(found):
    return {name: found[name][1] for name in BOUND if found[name][0] != "waiting"}


def with_changed_body(project, version=NEXT):
    copy = Copy(project.folder / "next", version)
    return {"path": [copy.replace(BLOCK_TABLE, LAST_LINE, LAST_LINE.replace("[:", "[1:")).folder]}


@pytest.mark.parametrize(
    ("version", "reviewed", "is_far"),
    [
        *((version, "0.35.0", False) for version in ("0.35.4", "0.35.0+cu129", "0.35.1.dev7+g1a2b")),
        *((version, NEWEST, False) for version in (f"{NEWEST}rc1", PATCH, NEXT, f"{NEXT}.dev1")),
        *((version, NEWEST, True) for version in (FAR, "1.0", "0.1.dev1+g1a2b", "0.0.0", "dev")),
        ("0.29.0", "0.29.0", False),
        ("0.28.2", "0.29.0", True),
    ],
)
def test_the_record_that_a_version_is_compared_with(version, reviewed, is_far):
    assert (versions.reviewed_for(version), versions.is_far(version)) == (reviewed, is_far)


@pytest.mark.parametrize("version", [FAR, "0.1.dev1"])
def test_far_off_the_hooks_are_off_with_a_warning_that_names_the_remedy(project, version):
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
    done = project.run(source, **numbered(project, FAR))
    shown = [records.parse(line) for line in done.stderr.splitlines()]
    assert [r["event"] for r in shown if r.get("hook") != "compile_key"] == ["vllm.untested"]
    assert len({record["pid"] for record in project.events("hook.skipped", untested=True)}) == 2


@pytest.mark.parametrize(
    ("version", "warnings"),
    [(f"{PATCH}.dev7+g1a2b", 1), (f"{NEWEST}rc1", 1), (NEXT, 1), (f"{NEWEST}+cu129", 0)],
)
def test_a_near_release_with_the_same_code_keeps_every_hook(project, version, warnings):
    assert off(states(project, **numbered(project, version))) == {}
    assert len(project.events("vllm.untested", level="warning")) == warnings


def test_the_switch_changes_nothing_on_a_tested_release(project):
    found = states(project, path=[release_path("0.34.0")], **TRY)
    assert found["fp8_gemm"] == ["skipped", "requires vllm>=0.35, and vllm is 0.34.0"]
    assert not project.events("vllm.untested") and not project.events("hook.skipped", level="warning")


def test_a_source_build_gets_the_patches_of_the_newest_release(project):
    def variants():
        return {(r["hook"], r["target"]) for r in project.events("hook.skipped", variant=True)}

    tested, expected = states(project), variants()
    project.log.unlink()
    assert states(project, **numbered(project, "0.1.dev1"), **TRY) == tested
    assert variants() == expected and expected


@pytest.mark.parametrize("version", [NEWEST, NEXT])
def test_a_changed_body_that_we_skip_switches_that_hook_off(project, version):
    """A vendor's build may differ from the release whose number it has."""
    environment = with_changed_body(project, version)
    [(name, reason)] = off(states(project, **environment)).items()
    assert name == "lean_step" and f"{GATHER} has changed since vLLM {NEWEST}" in reason
    [warning] = project.events("vllm.untested", level="warning")
    assert "These stay off: lean_step." in warning["reason"]
    assert off(states(project, **environment, **TRY)) == {}


def test_comments_docstrings_annotations_and_layout_are_no_change(project):
    copy = Copy(project.folder / "next")
    copy.replace(BLOCK_TABLE, LAST_LINE, f'"""A note."""  # and another\n\n        {LAST_LINE}  ')
    copy.replace(BLOCK_TABLE, "num_reqs_padded: int", "num_reqs_padded: 'int | None'")
    assert off(states(project, path=[copy.folder])) == {}


def test_doctor_gives_each_cause_once_with_its_hooks_and_shows_the_diff(project):
    environment = with_changed_body(project)
    (gdn := project.folder / "next/vllm/v1/attention/backends/gdn_attn.py").with_suffix(".new").write_text(
        gdn.read_text().replace("class GDNAttentionMetadata:", "class GdnMetadata:")
    )
    gdn.with_suffix(".new").replace(gdn)
    lines = project.cli("doctor", "--diff", code=1, **environment).stdout.splitlines()
    [missing, changed] = sorted(line for line in lines if line.startswith("error: "))
    assert "GDNAttentionMetadata does not exist" in missing
    assert missing.endswith("It costs gdn_decode, lean_step, prefill_graphs.")
    assert changed.endswith(f"{GATHER} has changed since vLLM {NEWEST}. It costs lean_step.")
    edits = [line[0] + line[1:].strip() for line in lines if line.startswith(("- ", "+ "))]
    assert edits == [f"-{LAST_LINE} out)", f"+{LAST_LINE.replace('[:', '[1:')} out)"]
    assert "2 errors." in lines
    assert "absent.whl" in project.cli("doctor", "--reviewed", "absent.whl", code=2, **environment).stderr


def test_a_method_class_that_has_moved_costs_only_its_format(project):
    copy = Copy(project.folder / "next").rename("AutoGPTQMoEMethod", "GptqExpertsMethod")
    assert off(states(project, path=[copy.folder])) == {}
    [skip] = project.events("hook.skipped", level="warning")
    assert skip["hook"] == "w4a16" and "it leaves out GPTQ experts" in skip["reason"]
    variants = project.events("hook.skipped", hook="w4a16", variant=True)
    left_out = [r["target"] for r in variants if not r["reason"].startswith("requires")]
    assert [target.partition(":")[2] for target in left_out] == [
        "AutoGPTQMoEMethod.process_weights_after_loading"
    ]


def test_only_the_hooks_that_pass_doctors_checks_are_tried(project):
    copy = Copy(project.folder / "next", FAR)
    copy.replace(BLOCK_TABLE, "def gather_block_tables(", "def collect_block_tables(")
    toy = ("toy.core:f", "wrap", "double")
    project.configure(
        hook("for_next", (*toy, {"requires": [f"vllm>={FAR}"]}), requires=["vllm>=0.35"]),
        hook("for_old", toy, requires=["vllm<0.33"]),
    )
    environment = {"path": [copy.folder]} | TRY
    found = states(project, **environment)
    assert list(off(found)) == ["lean_step"]
    [skip] = project.events("hook.skipped", level="warning", hook="lean_step")
    assert "gather_block_tables does not exist" in skip["reason"]
    assert found["for_next"] == ["waiting", None]
    assert found["for_old"] == ["skipped", f"requires vllm<0.33, and vllm is {FAR}"]
    findings = json.loads(project.cli("doctor", "--json", code=1, **environment).stdout)["findings"]
    assert {finding["check"] for finding in findings if finding["status"] == "error"} == {"lean_step"}
    listed = json.loads(project.cli("list", "--json", **environment).stdout)
    assert [found["name"] for found in listed if found["stands_down"]] == ["lean_step", "for_old"]


def test_the_demo_names_the_release_before_it_starts_a_server(project):
    refusal = project.cli("demo", code=1, **numbered(project, FAR)).stderr
    assert f"the demo needs fused_quant, which is off on this vLLM: vLLM {FAR} is too far" in refusal
    assert "Set RADIANCE_UNTESTED_VLLM=1" in refusal


def test_check_names_the_release_when_the_dry_run_fails(project):
    project.write("next/vllm/__init__.py", "raise ImportError('all is new')")
    refusal = project.cli("check", "tiny-bf16", "--card", "h100", code=2, **numbered(project, FAR)).stderr
    assert "all is new" in refusal and f"vLLM {FAR} is not among the tested releases" in refusal
