"""`radiance-hooks doctor`, against the source of real vLLM releases."""

import json
import zipfile

import pytest
from toy_project import ROOT, hook

from radiance_hooks.engine.scope import TESTED
from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.testing.releases import release_path

GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"


def findings(project, *arguments, code=0, **environment):
    return json.loads(project.cli("doctor", "--json", *arguments, code=code, **environment).stdout)[
        "findings"
    ]


def test_a_healthy_install_passes_without_importing_vllm_or_torch(project):
    done = project.cli("doctor", PYTHONPROFILEIMPORTTIME="1")
    assert "No errors" in done.stdout and "our sitecustomize loads" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not {"vllm", "torch", "my_hooks"} & imported


@pytest.mark.parametrize("version", SUPPORTED)
def test_every_bundled_target_exists_in_every_supported_release(project, version):
    found = findings(project, "--vllm", release_path(version), RADIANCE_HOOKS_CONFIG=None)
    assert [finding for finding in found if finding["status"] not in ("ok", "unused")] == []
    assert version in [finding["subject"] for finding in found]


@pytest.mark.parametrize(
    ("environment", "status"),
    [({}, "unused"), ({"RADIANCE_HOOK_FP8_GEMM": "1"}, "error"), ({"RADIANCE_REQUIRE": "fp8_gemm"}, "error")],
)
def test_a_hook_for_later_releases_is_an_error_only_if_asked_for(project, environment, status):
    arguments = "--vllm", release_path("0.29.0")
    found = findings(project, *arguments, code=int(status == "error"), **environment)
    first = next(finding for finding in found if finding["check"] == "fp8_gemm")
    assert first["status"] == status and "requires vllm>=0.35" in first["detail"]


def test_a_wheel_is_read_without_unpacking_it(project):
    release = release_path("0.29.0")
    with zipfile.ZipFile(project.folder / "old.whl", "w") as wheel:
        for file in (*release.glob("vllm/**/*.py"), *release.glob("*.dist-info/METADATA")):
            wheel.write(file, file.relative_to(release))
    project.configure(hook("new", (f"{GDN}._replayssm_decode", "wrap", "double")))
    found = findings(project, "--vllm", "old.whl", code=1)
    assert [finding["check"] for finding in found if finding["status"] == "error"] == ["new"]
    for wrong in ("conf", "conf/hooks.toml", "absent.whl"):
        assert wrong in project.cli("doctor", "--vllm", wrong, code=2).stderr


def test_an_unsupported_release_fails_and_its_targets_are_still_checked(project):
    project.write("next/vllm-0.99.0.dist-info/METADATA", "Name: vllm\nVersion: 0.99.0")
    project.write("next/vllm/__init__.py", "")
    project.configure(hook("port", ("other_card.ops:f", "wrap", "double"), when="my_hooks:no"))
    found = [(f["check"], f["status"], f["detail"]) for f in findings(project, "--vllm", "next", code=1)]
    assert ("fused_quant", "error", f"is skipped: vLLM 0.99.0 is too far from {TESTED}") in found
    assert ("fused_quant", "warning", "there is no module vllm.model_executor.layers.activation") in found
    assert ("port", "warning", "there is no module other_card.ops") in found


def test_each_kind_of_drift_is_named(project):
    project.write("conf/broken.py", "def f(:")
    builder = "vllm.v1.attention.backends.gdn_attn:GDNAttentionBackend.get_builder_cls"
    cases = {
        "moved": (
            ("vllm.model_executor.layers.fla.ops.index:prepare_chunk_offsets", "wrap", "double"),
            "vllm.third_party.flash_linear_attention.ops.index:prepare_chunk_offsets?",
        ),
        "moved_class": (
            ("vllm.model_executor.models.deepseek_v4.nvidia.model:DeepseekV4MoE.forward", "wrap", "double"),
            "vllm.models.deepseek_v4.nvidia.model:DeepseekV4MoE?",
        ),
        "renamed": ((f"{GDN}.split_ab", "wrap", "double"), ".split_ba?"),
        "kind": ((builder, "wrap", "double", {"kind": "method"}), "expected a method, found a staticmethod"),
        "signature": ((f"{GDN}.split_ba", "wrap", "double", {"signature": "self"}), "found (self, ba)"),
        "misfit": ((f"{GDN}.split_ba", "replace", "method"), "the replacement takes (self, x)"),
        "taken": ((f"{GDN}.get_attn_backend", "add", "method"), "already exists"),
        "no_code": ((f"{GDN}.split_ba", "wrap", "duoble"), "my_hooks:double?"),
        "bad_code": ((f"{GDN}.split_ba", "wrap", "broken:f"), "broken, line 1"),
        "arity": ((f"{GDN}.split_ba", "wrap", "method"), "a wrapper takes (wrapped, instance"),
        "uncallable": ((f"{GDN}.split_ba", "wrap", "SEVEN"), "not callable"),
        "constant": (("toy.core:LIMIT", "wrap", "double"), "is a constant"),
        "inherited": ((f"{GDN}.get_attn_backend", "wrap", "double", {"signature": "self"}), None),
        "from_torch": ((f"{GDN}.named_modules", "wrap", "double", {"kind": "method"}), None),
        "first": ((builder, "replace", "yes"), None),
        "second": ((builder, "replace", "no"), "'first' already owns"),
    }
    project.configure(*(hook(name, patch) for name, (patch, _) in cases.items()))
    found = {finding["check"]: finding for finding in findings(project, code=1)}
    for name, (_, problem) in cases.items():
        assert found[name]["status"] == ("error" if problem else "ok"), found[name]
        assert (problem or "") in found[name]["detail"]


def test_doctor_fails_unless_the_finder_would_load(project):
    other = project.write("other/sitecustomize.py", "")
    hidden = findings(project, code=1, PYTHONPATH=f"{other.parent}:{ROOT / 'sitecustomize'}:lib")[0]
    assert f"{other} hides ours" in hidden["detail"]
    assert "load under `radiance-hooks run --`" in findings(project, shim=False)[0]["detail"]
    assert "plugin" in findings(project, shim=False, RADIANCE_HOOKS="1")[0]["detail"]
    assert (
        "VLLM_PLUGINS"
        in findings(project, code=1, shim=False, RADIANCE_HOOKS="1", VLLM_PLUGINS="")[0]["detail"]
    )


def test_doctor_reports_a_broken_config(project):
    project.configure("[hooks.fused_quant]\nenabeld = true")
    assert "'enabled'" in findings(project, code=1)[-1]["detail"]


def test_a_stale_import_is_named_with_its_file_and_line(project):
    wrapper = "\ndef w(wrapped, instance, args, kwargs):\n    {}\n"
    stale = "from vllm.model_executor.layers.fla.ops.index import prepare_chunk_offsets"
    project.write("conf/helper.py", f"def work():\n    {stale}")
    cases = {
        "top": (
            stale + wrapper.format("pass"),
            "error",
            "top.py, line 1",
            "Did it move to vllm.third_party.",
        ),
        "name": (
            "\nfrom vllm.config import VlmConfig" + wrapper.format("pass"),
            "error",
            "line 2",
            "VlmConfig",
        ),
        "typed": (
            "from vllm.v1.worker.worker_base import SchedulerOutpt" + wrapper.format("pass"),
            "error",
            "",
            "",
        ),
        "inside": (wrapper.format("import vllm.gone"), "error", "inside.py, line 3", "vllm.gone"),
        "helped": (
            "import helper" + wrapper.format("helper.work()"),
            "error",
            "helper.py, line 2",
            "layers.fla",
        ),
        "library": ("import no_such_library" + wrapper.format("pass"), "error", "line 1", "no_such_library"),
        "maybe": (wrapper.format(f"if args:\n        {stale}"), "warning", "maybe.py, line 4", ""),
        "guarded": (
            f"try:\n    {stale}\nexcept ImportError:\n    pass" + wrapper.format("pass"),
            None,
            "",
            "",
        ),
        "unused": (f"def other():\n    {stale}" + wrapper.format("pass"), None, "", ""),
        "sound": (
            "from vllm import LLM, envs\nimport torch" + wrapper.format("import vllm.envs"),
            None,
            "",
            "",
        ),
    }
    for name, (text, *_) in cases.items():
        project.write(f"conf/{name}.py", text)
    project.configure(*(hook(name, ("toy.core:f", "wrap", f"{name}:w")) for name in cases))
    problems = {f["check"]: f for f in findings(project, code=1) if f["status"] not in ("ok", "unused")}
    assert {name: f["status"] for name, f in problems.items()} == {n: c[1] for n, c in cases.items() if c[1]}
    for name, finding in problems.items():
        assert cases[name][2] in finding["subject"] and cases[name][3] in finding["detail"]


RECORDS = """
    import dataclasses, enum, msgspec, pydantic, typing

    if typing.TYPE_CHECKING:
        from toy.core import f

    class Base(msgspec.Struct): ...

    class Message(Base):
        def __post_init__(self): ...

    @dataclasses.dataclass
    class Data:
        size: int = 1
        LIMIT: typing.ClassVar[int] = 1
        def __private(self): ...

    class Model(pydantic.BaseModel):
        @pydantic.model_validator(mode="after")
        def check(self): return self

    class Colour(enum.Enum):
        RED = 1
"""


def test_a_target_that_cannot_take_effect_is_an_error(project):
    project.write("lib/toy/records.py", RECORDS)
    cases = {
        "struct": ("toy.records:Message.__post_init__", "wrap", "double", "msgspec keeps"),
        "real": ("vllm.sampling_params:SamplingParams.__post_init__", "wrap", "double", "msgspec keeps"),
        "added": (
            "toy.records:Data.__post_init__",
            "add",
            "radiance_hooks:noop",
            "only if it was made with one",
        ),
        "default": ("toy.records:Data.size", "replace", "SEVEN", "its default was copied"),
        "validator": ("toy.records:Model.check", "wrap", "double", "pydantic keeps"),
        "member": ("toy.records:Colour.RED", "replace", "SEVEN", "enum"),
        "private": ("toy.records:Data.__private", "wrap", "double", "_Data__private"),
        "typed": ("toy.records:f", "wrap", "double", "does not exist"),
        "mangled": ("toy.records:Data._Data__private", "wrap", "double", ""),
        "constant": ("toy.records:Data.LIMIT", "replace", "SEVEN", ""),
    }
    operator = hook(
        "operator",
        ("vllm.model_executor.layers.attention.attention:unified_attention_with_output", "wrap", "double"),
    )
    project.configure(operator, *(hook(name, case[:3]) for name, case in cases.items()))
    found = {finding["check"]: finding for finding in findings(project, code=1)}
    for name, (*_, problem) in cases.items():
        assert found[name]["status"] == ("error" if problem else "ok") and problem in found[name]["detail"], (
            name
        )
    assert (
        found["operator"]["status"] == "warning" and "registers the original" in found["operator"]["detail"]
    )
    project.run("""
        import radiance_hooks
        from toy.records import Colour, Data, Message, Model

        Message(), Model()
        assert (Data().size, Colour.RED.value, Data.LIMIT) == (1, 1, 7)
        fired = [name for name, status in radiance_hooks.status().items() if status.state == "fired"]
        assert fired == ["constant"], fired
    """)
