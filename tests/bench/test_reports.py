"""What bench concludes from given measurements. test_engines.py has the real engines."""

import io
import json
import os
import tomllib

import pytest
from PIL import Image
from typer.testing import CliRunner

from radiance_hooks.bench import chart, firing, probes, session, suggestion, table
from radiance_hooks.bench.job import FORCED, HOOKS, STOCK, Arm, BenchError, Job
from radiance_hooks.bench.process import environment_of
from radiance_hooks.bench.results import Outcome, Results
from radiance_hooks.cli.main import app
from radiance_hooks.engine import config

JOB = Job("model", (), (1,), (64,), steps=4, rounds=2)
DECODE = "decode step, batch 1"
SCORES = [{"prompt": [{5: -1.0}], "decode": [{7: -0.5, 8: -2.0}], "tokens": [7]}]


@pytest.fixture(autouse=True)
def no_switches(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RADIANCE_")]:
        monkeypatch.delenv(name)


def statuses(*workers, enabled="auto"):
    """The driver sees nothing fire, as with several cards."""
    driver = dict.fromkeys(workers[0], "applied")
    return [
        {name: {"state": state, "enabled": enabled, "reason": "why"} for name, state in process.items()}
        for process in (driver, *workers)
    ]


@pytest.mark.parametrize(
    ("arm", "seen", "refusal"),
    [
        (Arm(HOOKS), statuses({"a": "fired", "b": "skipped", "csf_scales": "applied"}), None),
        (Arm(HOOKS), statuses({"a": "fired", "b": "applied"}), "b did not fire in worker 0: applied"),
        (Arm(HOOKS), statuses({"a": "fired", "b": "failed"}), "b did not fire in worker 0: failed"),
        (Arm(HOOKS), statuses({"a": "fired", "b": "skipped"}, enabled=True), "b did not fire"),
        (Arm(HOOKS), statuses({"a": "fired"}, {"a": "applied"}), "a did not fire in worker 1"),
        (Arm(HOOKS), statuses({"a": "skipped", "lifecycle": "fired"}), "no hook fired\n  a: why"),
        (Arm(HOOKS), [{}, {}], "no hook fired"),
        (Arm(FORCED, optional=("b",)), statuses({"a": "fired", "b": "skipped"}, enabled=True), None),
        (Arm("without a", without="a"), statuses({"a": "skipped", "b": "skipped"}, enabled=True), None),
        (Arm("without a", without="a"), statuses({"a": "fired"}), "a fired in it"),
        (Arm(STOCK, stock=True), statuses({"a": "fired"}), "a fired in it"),
        (Arm(STOCK, stock=True), [{}, {}], None),
    ],
)
def test_an_arm_is_refused_unless_its_hooks_fired(arm, seen, refusal):
    found = firing.refusal(arm, seen)
    assert found is None if refusal is None else found.startswith(refusal)


def test_a_stock_arm_sees_none_of_our_variables(monkeypatch):
    monkeypatch.setenv("RADIANCE_REQUIRE", "fused_quant")
    monkeypatch.setenv("RADIANCE_HOOKS", "1")
    ours = {name: value for name, value in environment_of(Arm(STOCK, True)).items() if "RADIANCE" in name}
    assert ours == {"RADIANCE_HOOKS": "0"}
    assert "RADIANCE_REQUIRE" in environment_of(Arm(HOOKS))
    assert "RADIANCE_REQUIRE" not in environment_of(Arm("without", without="fused_quant"))


def test_an_early_launch_is_charged_only_after_its_predecessor_ends():
    launches = [("gemm", 0, 10), ("norm", 1, 12), ("gemm", 2, 20), ("copy", 23, 24)]
    assert probes.share_out(launches) == [
        ("gemm", 2, 18),
        (probes.IDLE, 0, 3),
        ("norm", 1, 2),
        ("copy", 1, 1),
    ]


def outcome(arm, *rounds, fired=(), tokens=1):
    return Outcome(
        arm, None, list(fired), {DECODE: list(rounds)}, {DECODE: [tokens]}, 2**30, [("k", 9, 5)], SCORES
    )


def without(name, *rounds, fired):
    return outcome(
        Arm(f"without {name}", variables={f"RADIANCE_HOOK_{name.upper()}": "0"}, without=name),
        *rounds,
        fired=fired,
    )


def results(*outcomes):
    every = outcome(Arm(STOCK, True), 10, 10.1, 9.9), *outcomes
    return Results(JOB, {"card": "A card", "vllm": "1"}, {each.arm.name: each for each in every}, HOOKS)


BOTH = ("fused_quant", "gdn_merge")


def test_the_report_its_tables_and_its_chart():
    refused = Outcome(Arm("other"), "it crashed", times={DECODE: [1]})
    found = results(outcome(Arm(HOOKS), 8, fired=BOTH), without("fused_quant", 9.5, fired=BOTH[1:]), refused)
    report = json.loads(json.dumps(found.summary("model")))
    assert report["arms"][HOOKS]["times"][DECODE]["speed_up"] == 1.25
    assert report["arms"][STOCK]["times"][DECODE]["spread"] == pytest.approx(0.02)
    assert report["shares"] == {"fused_quant": {DECODE: {"saved_ms": 1.5, "share": 0.75}}}
    assert "other" not in report["arms"] and report["refused"] == {"other": "it crashed"}
    rows = [row for rows in table.tables(report, profile=True) for row in rows]
    assert [DECODE, HOOKS, "8.00 ms", "1.250x", ""] in rows
    assert ["launches, batch 1", HOOKS, "9", "+0.0%", ""] in rows
    assert ["fused_quant", DECODE, "1.50 ms", "75%"] in rows
    pixels = dict(
        map(reversed, Image.open(io.BytesIO(chart.draw("title", chart.bars_of(report)))).getcolors(9999))
    )
    assert pixels[0x00, 0x72, 0xB2] / pixels[0xE6, 0x9F, 0x00] == pytest.approx(9.5 / 8, rel=0.02)


def test_a_gain_within_the_spread_has_no_shares():
    report = results(outcome(Arm(HOOKS), 9.9), without("gdn_merge", 9.95, fired=())).summary("model")
    assert report["shares"]["gdn_merge"][DECODE]["share"] is None


@pytest.mark.parametrize(
    ("hooks", "rival", "on"),
    [
        ((8, 8.1), without("gdn_merge", 7, fired=BOTH[:1]), {"fused_quant"}),
        ((8, 8.4), without("gdn_merge", 8.15, fired=BOTH[:1]), set(BOTH)),
        ((11, 11.1), without("gdn_merge", 12, fired=BOTH[:1]), set()),
        ((8, 8.1), outcome(Arm("drafts less well"), 7, fired=BOTH[:1], tokens=0.8), set(BOTH)),
    ],
    ids=["a-hook-costs", "within-the-spread", "stock-wins", "by-the-token"],
)
def test_the_suggestion_is_a_config_of_the_fastest_arm(tmp_path, hooks, rival, on):
    file = tmp_path / "hooks.toml"
    file.write_text(suggestion.suggest(results(outcome(Arm(HOOKS), *hooks, fired=BOTH), rival)))
    loaded = config.load({"RADIANCE_HOOKS_CONFIG": str(file)}).hooks
    assert {name for name, hook in loaded.items() if hook.enabled} == on | set(firing.UNTIMED)


def test_the_suggestion_keeps_the_users_hooks_and_options(tmp_path, monkeypatch):
    file = tmp_path / "odd\nname.toml"
    file.write_text('[hooks.mine]\noptions = { n = 1 }\n[[hooks.mine.patch]]\ntarget = "a:b"\nwrap = "c:d"\n')
    monkeypatch.setenv("RADIANCE_HOOKS_CONFIG", str(file))
    monkeypatch.setenv("RADIANCE_HOOK_FUSED_QUANT__SILU", "0")
    hooks = tomllib.loads(suggestion.suggest(results(outcome(Arm(HOOKS), 8, fired=("mine", *BOTH)))))["hooks"]
    assert hooks["mine"] == {
        "enabled": True,
        "options": {"n": 1},
        "patch": [{"target": "a:b", "wrap": "c:d"}],
    }
    assert hooks["fused_quant"] == {"enabled": "auto", "options": {"silu": False}}


@pytest.mark.parametrize(
    ("free_gib", "order"),
    [
        (70, "stock a b b a stock"),
        (20, "stock a a stock stock b b stock"),
        (5, "stock stock a a b b stock stock"),
    ],
)
def test_arms_alternate_in_groups_that_fit(monkeypatch, tmp_path, free_gib, order):
    timed, alive = [], set()

    class Scripted:
        def __init__(self, job, arm, stem):
            self.arm = arm
            alive.add(arm.name)

        def stop(self):
            alive.remove(self.arm.name)

        def ask(self, method, *arguments):
            assert len(alive) * 10 <= 10 + free_gib
            timed.extend([self.arm.name] * (method == "prefill"))
            if (self.arm.name, method) == ("b", "kernels"):
                raise BenchError("it broke")
            hooks = [{}, {}] if self.arm.stock else statuses({"x": "fired"})
            answers = {
                "hooks": hooks,
                "memory": (10 * 2**30, free_gib * 2**30),
                "decode": (1, 1),
                "prefill": 1,
            }
            return (answers | {"scores": SCORES, "kernels": [], "machine": {}})[method]

    monkeypatch.setattr(session, "ArmProcess", Scripted)
    with session.Session(JOB, tmp_path, None, print) as running:
        running.compare([Arm("a"), Arm("b")])
        report = running.finish().summary("model")
    assert " ".join(timed) == order and not alive
    assert (list(report["arms"]), report["refused"]) == ([STOCK, "a"], {"b": "it broke"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["27b-mxfp"], "27b-mxfp4"),
        (["./absent"], "no folder, hub name or preset"),
        (["27b-fp8", "--batch", "1,0"], "--batch takes whole numbers"),
        (["27b-fp8", "--prefill", "long"], "--prefill takes whole numbers"),
        (["some/model", "--layers", "8"], "presets only"),
        (["27b-fp8", "--try", "absent.toml"], "absent.toml"),
        (["27b-fp8", "--stock-with", "'"], "No closing quotation"),
        (["27b-fp8", "--out", "."], "overwrites nothing"),
    ],
)
def test_bad_input_starts_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").touch()
    result = CliRunner().invoke(app, ["bench", *arguments])
    assert result.exit_code == 2 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_nothing_is_suggested_where_only_stock_was_measured(tmp_path, monkeypatch):
    only_stock = results(Outcome(Arm(HOOKS), refused="it broke"))
    for step in "compare", "try_forcing", "ablate":
        monkeypatch.setattr(session.Session, step, lambda *arguments: None)
    monkeypatch.setattr(session.Session, "finish", lambda self: only_stock)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    result = CliRunner().invoke(app, ["bench", "27b-fp8", "--suggest", "--out", str(tmp_path)])
    assert (result.exit_code, result.stdout) == (1, "") and "it broke" in result.stderr
    assert not (tmp_path / "hooks.toml").exists()


@pytest.mark.parametrize(
    ("arguments", "graphs"),
    [
        ((), [1, 128]),
        (("--spec-method", "mtp", "--spec-tokens", "3"), [1, 4, 128, 512]),
        (("--speculative-config", '{"num-speculative-tokens": 1}'), [1, 2, 128, 256]),
    ],
)
def test_graphs_cover_one_request_and_the_drafts(monkeypatch, arguments, graphs):
    from radiance_hooks.bench import start

    monkeypatch.setattr(start.current_platform, "device_type", "cpu")
    monkeypatch.setattr(start.LLMEngine, "from_engine_args", lambda given, context: given)
    monkeypatch.setattr(start.EngineArgs, "from_cli_args", lambda given: given)
    job = Job("model", ("--num-gpu-blocks-override", "9", *arguments), (128,), (4096,), 4, 1)
    assert start.start_engine(job, ()).cudagraph_capture_sizes == graphs
