"""Parsing, layering and switches."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_project import ADD_100, hook

from radiance_hooks import ConfigError
from radiance_hooks.engine import config, parse, toml_file, versions

PATCH = ("toy.core:f", "wrap", "add_100")
OPTIONS = {"limit": 3, "rate": 0.5, "label": "a", "flag": True, "ids": [1], "out": ""}
TYPED = hook(
    "mine",
    PATCH,
    options=OPTIONS,
    paths=["out"],
    aliases={"OLD": "enabled", "OLD_LIMIT": "limit", "OLD_OUT": ["out", "enabled"]},
)
seeded = settings(derandomize=True, deadline=None, max_examples=150)


@pytest.fixture
def load(tmp_path):
    def load(text="", **environment):
        (tmp_path / "mine.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return config.load({"RADIANCE_HOOKS_CONFIG": str(tmp_path / "mine.toml"), **environment})

    return load


def test_the_environment_beats_the_file_which_beats_the_bundled_one(load, tmp_path):
    bundled = config.load({}).hooks["fused_quant"]
    assert (bundled.enabled, bundled.decided_by) == ("auto", str(config.BUNDLED))
    text = "[hooks.fused_quant]\nenabled = false\noptions.silu = false"
    laid = load(text).hooks["fused_quant"]
    assert (laid.enabled, laid.decided_by) == (False, str(tmp_path / "mine.toml"))
    assert laid.options == {**bundled.options, "silu": False}
    assert laid.patch == bundled.patch
    switched = load(text, RADIANCE_HOOK_FUSED_QUANT="On", RADIANCE_HOOK_FUSED_QUANT__SILU="YES").hooks[
        "fused_quant"
    ]
    assert (switched.enabled, switched.decided_by) == (True, "RADIANCE_HOOK_FUSED_QUANT")
    assert switched.options == bundled.options
    assert len(load(hook("fused_quant", PATCH)).hooks["fused_quant"].patch) == 1


def test_the_switches_of_existing_deployments(load):
    old = {f"RADIANCE_FUSED_NORM_QUANT{suffix}": "0" for suffix in ("_ADD_RMS", "_SILU", "_GDN")}
    fused = load(RADIANCE_FUSED_NORM_QUANT="1", RADIANCE_HOOK_FUSED_QUANT__GDN="1", **old).hooks[
        "fused_quant"
    ]
    assert fused.enabled is True
    assert [fused.options[site] for site in ("add_rms", "silu", "gdn")] == [False, False, True]


def test_options_are_typed_like_their_defaults(load):
    values = {"LIMIT": " 7", "RATE": "2", "LABEL": "007", "FLAG": "no", "IDS": "4, 5", "OUT": "~/x"}
    options = (
        load(TYPED, **{f"RADIANCE_HOOK_MINE__{name}": v for name, v in values.items()}).hooks["mine"].options
    )
    expected = {
        "limit": 7,
        "rate": 2.0,
        "label": "007",
        "flag": False,
        "ids": [4, 5],
        "out": f"{Path.home()}/x",
    }
    assert repr(options) == repr(expected)


def test_an_alias_may_switch_its_hook_on_and_our_names_win(load):
    off = TYPED.replace("paths", "enabled = false\npaths")
    mine = load(off, OLD_OUT="x").hooks["mine"]
    assert (mine.enabled, mine.options["out"]) == (True, str(Path("x").absolute()))
    mine = load(off, OLD="1", OLD_LIMIT="1", RADIANCE_HOOK_MINE="0", RADIANCE_HOOK_MINE__LIMIT="2").hooks[
        "mine"
    ]
    assert (mine.enabled, mine.options["limit"]) == (False, 2)
    counts = (load("", RADIANCE_HOOK_DRAFT_HEAD__COUNT=count).hooks["draft_head"] for count in "09")
    assert [hook.enabled for hook in counts] == ["auto", True]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[hook.x]", "hook: unknown key 'hook'. The nearest valid name is 'hooks'"),
        ("[hooks.fused_qaunt]\nenabled = false", "nearest valid name is 'fused_quant'"),
        ("[hooks.fused_quant]\nenable = false", "fused_quant.enable: unknown key 'enable'. The nearest valid"),
        ("[hooks.fused_quant]\noptions.slu = false", "unknown option 'slu'. The nearest valid name is 'silu'"),
        ("[hooks.fused_quant]\noptions.silu = 'no'", "options.silu: expected true or false, got 'no'"),
        (ADD_100.replace("plus", "fused_quant") + "[hooks.fused_quant.options]\nsliu = false", "'silu'"),
        ("[hooks.fused_quant]\nenabled = 'maybe'", "got 'maybe'"),
        (ADD_100 + "replace = 'a:b'", "this has wrap and replace"),
        (ADD_100.replace("wrap", "warp"), "patch[0].warp: unknown key 'warp'. The nearest valid name is 'wrap'"),
        (ADD_100.replace("core:f", "core.f"), "expected 'package.module:name', got 'toy.core.f'"),
        (ADD_100.replace("wrap", "call"), "a bare module name"),
        (hook("a", PATCH, requires=["vllm=>1"]), "requires[0]: expected a requirement"),
        (hook("a", PATCH, after=["compile_ky"]), "nearest valid name is 'compile_key'"),
        (hook("a", PATCH, after=["b"]) + hook("b", PATCH, after=["a"]), "cycle: a -> b -> a"),
        (hook("a", PATCH, aliases={"X": "enabld"}), "nearest valid name is 'enabled'"),
        (hook("a", PATCH, PATCH), "there 2 times"),
        (hook("a__b", PATCH), "single underscores"),
        (hook("Fused-Quant", PATCH), "would switch both"),
        ("[hooks\n", "line 1"),
        ("[hooks.fused_quant]\nenabled =\xa0true\n", r"'enabled =\xa0true'"),
        ("[hooks.fused_quant]".encode("utf-16-le"), "Save the file as UTF-8"),
        (hook("a", PATCH, process="workers"), "nearest valid name is 'worker'"),
        pytest.param("#" * (1 << 20) + "\n", "larger than 1 MiB", id="large"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)  # fmt: skip
def test_a_wrong_file_is_refused_by_name(load, tmp_path, text, words):
    with pytest.raises(ConfigError) as refusal:
        load(text)
    assert str(refusal.value).startswith(str(tmp_path / "mine.toml"))
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("RADIANCE_HOOK_FUSED_QUAN", "1", "'RADIANCE_HOOK_FUSED_QUANT'"),
        ("RADIANCE_HOOK_FUSED_QUANT_SILU", "1", "'RADIANCE_HOOK_FUSED_QUANT__SILU'"),
        ("RADIANCE_HOOKS_CONFG", "x", "'RADIANCE_HOOKS_CONFIG'"),
        ("RADIANCE_HOOK_MINE", "enabled", "got 'enabled'"),
        ("RADIANCE_HOOK_MINE__LIMIT", "1.5", "expected int"),
        ("RADIANCE_HOOKS", "2", "got '2'"),
        ("RADIANCE_REQUIRE", "mine, mien", "'mine'"),
        ("RADIANCE_LOG_LEVEL", "warn", "'warning'"),
        ("RADIANCE_LOG_FORMAT", "jsonl", "'json'"),
    ],
)
def test_a_wrong_switch_is_refused_by_name(load, variable, value, words):
    with pytest.raises(ConfigError, match=f"^{variable}: ") as refusal:
        load(TYPED, **{variable: value})
    assert words in str(refusal.value)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="regular file"):
        toml_file.read(str(tmp_path / "pipe"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(project, encoding):
    folder = project.folder / "Mes réglages (1)"
    project.config.parent.rename(folder)
    text = hook("plus", PATCH, options={"out": "../out"}, paths=["out"]) + "# déjà vu\n"
    (folder / "hooks.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    source = "import radiance_hooks, toy.core; print(toy.core.f(1), radiance_hooks.options('plus')['out'])"
    done = project.run(source, HOME=project.folder, RADIANCE_HOOKS_CONFIG="~/Mes réglages (1)/hooks.toml")
    assert done.stdout == f"102 {project.folder}/out\n"


@pytest.mark.parametrize("version", ["0.35.0", "0.35.0rc2", "0.35.1.dev7+g1a2b.cu130"])
def test_a_nightly_counts_as_its_release(version):
    assert versions.unmet(["vllm>=0.35"], lambda name: version) is None
    assert version in versions.unmet(["vllm<0.35"], lambda name: version)


WORDS = [
    "target",
    "wrap",
    "call",
    "patch",
    "post_load",
    "step",
    "enabled",
    "options",
    "paths",
    "aliases",
    "after",
]
WORDS += ["requires", "kind", "signature", "a", "a:b", "auto", "silu"]
texts = st.sampled_from(WORDS) | st.text(max_size=4)
values = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.dates() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
BUNDLED = config.load({}).hooks


@seeded
@given(
    st.sampled_from(["fused_quant", "new"]),
    st.dictionaries(texts, values, max_size=2),
    st.dictionaries(texts, values, max_size=1),
)
def test_any_table_is_taken_or_refused_clearly(name, keys, patch_keys):
    table = {"patch": [{"target": "a:b", "wrap": "a:b", **patch_keys}], **keys}
    try:
        laid = parse.lay_over(BUNDLED, "mine.toml", {"hooks": {name: table}})
    except ConfigError as refusal:
        assert str(refusal).startswith(f"mine.toml: hooks.{name}")
    else:
        assert laid[name].enabled in (True, False, "auto")
        assert all(laid[other] is BUNDLED[other] for other in BUNDLED if other != name)


@seeded
@given(st.integers(0, len(TYPED)), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_is_taken_or_refused_clearly(at, cut, inserted):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(TYPED.encode()[:at] + inserted + TYPED.encode()[at + cut :])
        watched = toml_file.target_modules(file.name)
        try:
            laid = parse.lay_over({}, file.name, toml_file.read(file.name))
        except ConfigError as refusal:
            assert str(refusal).startswith(file.name)
        else:
            assert watched == {patch.module for parsed in laid.values() for patch in parsed.patch}


@settings(seeded, max_examples=15)
@given(st.permutations(range(6)), st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_every_hook_follows_those_it_names(written, edges):
    after = {at: [f"h{b}" for a, b in edges if a == at and b < a] for at in written}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text("".join(hook(f"h{at}", PATCH, after=after[at]) for at in written))
        order = list(config.load({"RADIANCE_HOOKS_CONFIG": file.name}).hooks)
    assert all(order.index(name) < order.index(f"h{at}") for at in written for name in after[at])


def test_users_hooks_follow_the_bundled_ones_that_they_may_build_on(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text(hook("mine", PATCH) + hook("later", PATCH, after=["fused_quant"]))
    order = list(config.load({"RADIANCE_HOOKS_CONFIG": str(file)}).hooks)
    wanted = ["gdn_decode", "draft_head", "fused_quant", "fp8_gemm", "mine", "gdn_merge", "later"]
    assert [name for name in order if name in wanted] == wanted


@pytest.mark.parametrize(
    "service", ["RADIANCE", "RADIANCE_HOOKS", "RADIANCE_HOOKS_METRICS", "RADIANCE_HOOK_MINE"]
)
def test_the_variables_of_a_kubernetes_service_are_not_ours(load, service):
    address = "tcp://127.0.0.1:80"
    injected = {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP_ALT": "80",
        "PORT": address,
    }
    injected |= {
        "PORT_80_TCP": address,
        "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80",
        "PORT_53_UDP_ADDR": "::1",
    }
    assert load(TYPED, **{f"{service}_{name}": value for name, value in injected.items()}) == load(TYPED)
    with pytest.raises(ConfigError, match="no such hook or option"):
        load(TYPED, RADIANCE_HOOK_MINE__SERVICE_PORT="80")
