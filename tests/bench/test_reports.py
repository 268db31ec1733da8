"""What bench concludes from given measurements. test_engines.py has the real engines."""

import dataclasses
import errno
import io
import json
import os
import tomllib

import pytest
from PIL import Image
from typer.testing import CliRunner

from radiance_hooks.bench import chart, firing, probes, session, suggestion, table
from radiance_hooks.bench.job import FORCED, HOOKS, STOCK, TUNED, Arm, BenchError, Job, Stock, load_measures
from radiance_hooks.bench.process import environment_of
from radiance_hooks.bench.results import Outcome, Results
from radiance_hooks.cli.main import app
from radiance_hooks.engine import config

JOB = Job("model", (), (1,), (64,), steps=4, rounds=2)
DECODE = "decode step, batch 1"
QWEN = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
SCORES = [{"prompt": [{5: -1.0}], "decode": [{7: -0.5, 8: -2.0}], "tokens": [7]}]
SHARED = [SCORES[0] | {"prompt_tokens": 900, "cached_tokens": 784}]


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


def test_a_kernel_beside_a_longer_one_leaves_no_idle_time():
    launches = [("experts", 0, 100), ("shared", 60, 70), ("shared", 95, 104), ("sum", 106, 107)]
    assert probes.share_out(launches) == [
        ("experts", 1, 100),
        ("shared", 2, 4),
        (probes.IDLE, 0, 2),
        ("sum", 1, 1),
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
    by_name = {each.arm.name: each for each in every}
    return Results(JOB, {"card": "A card", "vllm": "1"}, by_name, HOOKS, complete=True)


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
    bars = chart.figure("title", chart.bars_of(report)).axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([10 / 8, 10 / 9.5])


@pytest.mark.parametrize(
    ("stock", "hooks", "verdict"),
    [
        ((10, 10.1, 9.9), (8, 8, 14.3), "within noise"),
        ((10, 12.5, 9.9), (8, 8, 8), "within noise"),
        ((10, 10.1, 9.9), (10.1, 10.1, 10.1), "within noise"),
        ((10, 10.1, 9.9), (8, 8, 9.9), "1.25"),
        ((10, 10.1, 9.9), (12.5, 12.5, 12.6), "0.80"),
    ],
)
def test_a_difference_within_either_spread_has_no_ratio(stock, hooks, verdict):
    report = results(outcome(Arm(STOCK, True), *stock), outcome(Arm(HOOKS), *hooks)).summary("model")
    assert next(table.tables(report, profile=False))[2][3].startswith(verdict)
    axes = chart.figure("title", chart.bars_of(report)).axes[0]
    assert axes.texts[0].get_text().startswith(verdict)
    assert axes.patches[0].get_fill() == (verdict != "within noise")


def test_the_load_and_the_shared_prefixes_in_the_report():
    found = results(outcome(Arm(HOOKS), 8))
    stock, hooks = found.outcomes.values()
    stock.times |= dict(zip(load_measures(8), ([2.5], [90], [60]), strict=True))
    hooks.times |= dict(zip(load_measures(8), ([2], [100], [30]), strict=True))
    stock.shared_scores, hooks.shared_scores = SHARED, [SHARED[0] | {"decode": [{7: -0.75, 8: -2.0}]}]
    rows = [row[:4] for row in next(table.tables(found.summary("model"), profile=False))]
    assert ["tokens a second, 8 clients", HOOKS, "500.0 tokens/s", "1.250x"] in rows
    assert ["time to first token, 8 clients", HOOKS, "100.00 ms", "0.900x"] in rows
    assert ["99th-percentile gap, 8 clients", HOOKS, "30.00 ms", "2.000x"] in rows
    assert ["log-probability gap, shared prefixes", HOOKS, "mean 0.083", "largest 0.250"] in rows
    assert ["from the prefix cache", HOOKS, "784 of 900 tokens", ""] in rows


@pytest.mark.filterwarnings("error")
def test_names_in_the_chart_stay_text():
    name = r"_模型 $\nosuchsymbol{$"
    groups = {name: {name: chart.Bar(1.2, 1.1, 1.3, name)}}
    assert Image.open(io.BytesIO(chart.draw(name, groups))).format == "PNG"
    assert [text.get_text() for text in chart.figure("", groups).axes[0].get_legend().texts] == [name]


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


def answer(arm, method, free_gib=70):
    """What a scripted arm says when it is asked."""
    return {
        "hooks": [{}, {}] if arm.stock else statuses({"x": "fired"}),
        "machine": {"card": "A card"},
        "missing": ["DeepGEMM"],
        "settings": {},
        "memory": (10 * 2**30, free_gib * 2**30),
        "wake": None,
        "decode": (1, 1),
        "prefill": 1,
        "load": (1, 2, 3),
        "scores": SCORES,
        "shared_scores": SHARED,
        "kernels": [("gemm", 2, 30)],
        "prefill_kernels": [("large gemm", 2, 900)],
    }[method]


class ScriptedArm:
    """Stands in for `ArmProcess`."""

    flags = ()

    def __init__(self, job, arm, stem):
        self.arm, self.events = arm, stem

    def tuned_flags(self):
        return list(self.flags)

    def seconds_to_ready(self):
        return 41.6

    def ran_out_of_memory(self):
        return False

    def stop(self):
        pass


@pytest.mark.parametrize(
    ("free_gib", "order"),
    [
        (70, "stock a b b a stock"),
        (20, "stock a a stock stock b b stock"),
        (14, "stock stock a a b b stock stock"),  # a second arm would leave prefill_graphs no room
        (5, "stock stock a a b b stock stock"),
    ],
)
def test_arms_alternate_in_groups_that_fit(monkeypatch, tmp_path, free_gib, order):
    timed, alive = [], set()

    class Scripted(ScriptedArm):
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
            return answer(self.arm, method, free_gib)

    def save(found):
        """Every stage of a run must make a table."""
        if found.measured():
            assert next(table.tables(found.summary("model"), profile=True))

    monkeypatch.setattr(session, "ArmProcess", Scripted)
    with session.Session(dataclasses.replace(JOB, clients=(8,)), tmp_path, None, print, save) as running:
        running.compare([Arm("a"), Arm("b")])
        report = running.finish().summary("model")
    assert " ".join(timed) == order and not alive
    assert (list(report["arms"]), report["refused"]) == ([STOCK, "a"], {"b": "it broke"})


FLAGS = ("--use-replayssm",)


@pytest.mark.parametrize(
    ("stock", "together", "flags", "trouble", "started", "arms"),
    [
        ("both", 1, FLAGS, None, [STOCK, TUNED, HOOKS, STOCK], [STOCK, TUNED, HOOKS]),
        ("both", 2, FLAGS, None, [STOCK, TUNED, HOOKS], [STOCK, TUNED, HOOKS]),
        ("both", None, FLAGS, None, [STOCK, TUNED, HOOKS], [STOCK, TUNED, HOOKS]),
        ("both", 1, (), None, [STOCK, HOOKS, STOCK], [STOCK, HOOKS]),
        ("both", 2, FLAGS, "fails", [STOCK, TUNED, HOOKS], [STOCK, HOOKS]),
        ("both", None, FLAGS, "fails", [STOCK, TUNED, HOOKS], [STOCK, HOOKS]),
        ("both", 2, FLAGS, "needs the card", [STOCK, TUNED, HOOKS, TUNED], [STOCK, TUNED, HOOKS]),
        ("tuned", 1, FLAGS, None, [TUNED, HOOKS, TUNED], [TUNED, HOOKS]),
        ("tuned", 2, (), None, [TUNED, STOCK, HOOKS], [STOCK, HOOKS]),
        ("tuned", 2, FLAGS, "fails", [TUNED, STOCK, HOOKS], [STOCK, HOOKS]),
        ("default", 2, FLAGS, None, [STOCK, HOOKS], [STOCK, HOOKS]),
    ],
)
def test_which_stock_arms_run(monkeypatch, tmp_path, stock, together, flags, trouble, started, arms):
    launched, alive = [], set()

    class Scripted(ScriptedArm):
        def __init__(self, job, arm, stem):
            super().__init__(job, arm, stem)
            self.flags = flags
            launched.append(arm.name)
            alive.add(arm.name)
            assert len(alive) <= (together or 3)

        def stop(self):
            alive.remove(self.arm.name)

        def ran_out_of_memory(self):
            return trouble == "needs the card"

        def ask(self, method, *arguments):
            if self.arm.tuned and (trouble == "fails" or (trouble and len(alive) > 1)):
                raise BenchError("it broke")
            return answer(self.arm, method)

    def save(found):
        if found.measured():
            assert next(table.tables(found.summary("model"), profile=True))

    monkeypatch.setattr(session, "ArmProcess", Scripted)
    job = dataclasses.replace(JOB, stock=Stock(stock))
    with session.Session(job, tmp_path, together, print, save) as running:
        running.compare([Arm(HOOKS)])
        report = running.finish().summary("model")
    assert (launched, list(report["arms"]), report["refused"]) == (started, arms, {})
    assert all(len(arm["times"][DECODE]["rounds_ms"]) >= job.rounds for arm in report["arms"].values())
    assert ("Stock failed with --use-replayssm" in "".join(table.caveats(report))) == (trouble == "fails")
    assert ("Tuned stock has --use-replayssm" in table.method(report)) == (TUNED in arms)
    assert DECODE in chart.bars_of(report)


def test_each_ratio_is_against_the_faster_stock_arm():
    found = results(outcome(Arm(TUNED, True, tuned=True), 11), outcome(Arm(HOOKS), 8))
    for each, time in zip(found.outcomes.values(), (120, 30, 24), strict=True):
        each.times["prefill"] = [time]
    report = found.summary("model")
    headings, *rows = (row[:5] for row in next(table.tables(report, profile=False)))
    assert headings[3:] == ["Against the faster stock", "Against default stock"]
    assert rows[:6] == [
        [DECODE, STOCK, "10.00 ms", "", ""],
        [DECODE, TUNED, "11.00 ms", "0.909x", "0.909x"],
        [DECODE, HOOKS, "8.00 ms", "1.250x", "1.250x"],
        ["prefill", STOCK, "120.00 ms", "0.250x", ""],
        ["prefill", TUNED, "30.00 ms", "", "4.000x"],
        ["prefill", HOOKS, "24.00 ms", "1.250x", "5.000x"],
    ]
    assert [time["baseline"] for time in report["arms"][HOOKS]["times"].values()] == [STOCK, TUNED]
    assert chart.bars_of(report)["prefill"][HOOKS][:4] == (1.25, 1.25, 1.25, "30.00 to 24.00 ms")


def test_a_step_with_drafts_counts_by_the_token():
    found = results(outcome(Arm(STOCK, True), 10, tokens=2.8), outcome(Arm(HOOKS), 8, tokens=2))
    found.settings = {"drafts": 3}
    rows = next(table.tables(found.summary("model"), profile=False))
    assert rows[1][2:4] == ["280.0 tokens/s, 2.80 in 10.00 ms", ""]
    assert rows[2][2:4] == ["250.0 tokens/s, 2.00 in 8.00 ms", "0.893x"]


@pytest.fixture
def scripted_bench(monkeypatch, tmp_path):
    """Runs the command with scripted arms. `before` sees each question first."""

    def run(*options, before=lambda method: None, asked=None):
        class Scripted(ScriptedArm):
            def ask(self, method, *arguments):
                before(method)
                if asked is not None:
                    asked.append((method, *arguments))
                return answer(self.arm, method)

        monkeypatch.setattr(session, "ArmProcess", Scripted)
        monkeypatch.setattr("signal.signal", lambda *arguments: None)
        return CliRunner().invoke(app, ["bench", "27b-block-fp8", "--out", str(tmp_path), *options])

    return run


def test_the_defaults_the_profiles_and_a_missing_library(scripted_bench, tmp_path, monkeypatch):
    titles = []
    monkeypatch.setattr(chart, "draw", lambda title, groups: titles.append(title) or b"")
    result = scripted_bench("--profile", "--rounds=4")
    report = json.loads((tmp_path / "report.json").read_text())
    hooks = report["arms"][HOOKS]
    assert {measure: len(time["rounds_ms"]) for measure, time in hooks["times"].items()} == {
        **{f"decode step, batch {batch}": 4 for batch in (1, 8, 32)},
        **{f"prefill, {tokens} tokens": 4 for tokens in (128, 1024, 4096)},
        **dict.fromkeys(load_measures(8), 3),
    }
    assert list(hooks["profiles"]) == ["decode step, batch 32", "prefill, 4096 tokens"]
    assert "Kernels of stock, prefill, 4096 tokens" in result.stdout
    assert report["missing"] == ["DeepGEMM"] and report["complete"]
    assert "DeepGEMM is missing" in result.stdout and "DeepGEMM is missing" in titles[0]


@pytest.mark.parametrize(
    ("options", "decoded", "served"),
    [
        ([], [QWEN], [QWEN]),
        (
            ["--sampling=greedy", "--sampling=top_p=0.9"],
            [{"temperature": 0}, {"top_p": 0.9}],
            [{"temperature": 0}],
        ),
        (["--sampling=greedy", "--load-sampling=qwen, top_k=5"], [{"temperature": 0}], [QWEN | {"top_k": 5}]),
        (["--http", "--sampling=qwen", "--sampling=temperature"], [], [QWEN, {"temperature": 1}]),
    ],
)
def test_each_sampling_is_timed_under_a_name_of_its_own(scripted_bench, tmp_path, options, decoded, served):
    asked = []
    assert scripted_bench(*options, "--rounds=1", "--layers=4", asked=asked).exit_code == 0
    assert [q[-1].settings for q in asked if q[:2] == ("decode", 8)][::2] == decoded
    assert [q[-1].settings for q in asked if q[0] == "load"][::2] == served
    report = json.loads((tmp_path / "report.json").read_text())
    assert [list(each.values()) for each in report["sampling"].values()] == [decoded, served]
    prefills = 0 if report["http"] else 3
    assert len(report["arms"][HOOKS]["times"]) == 3 * len(decoded) + prefills + 3 * len(served)
    assert report["arms"][HOOKS]["ready_seconds"] == [41.6]


def test_an_interrupted_run_leaves_what_it_had_measured(scripted_bench, tmp_path):
    def interrupt(method):
        if method == "load":
            raise KeyboardInterrupt

    assert scripted_bench(before=interrupt).exit_code == 130
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["complete"] and len(report["arms"][HOOKS]["times"]) == 6
    assert "had not finished" in (tmp_path / "report.txt").read_text()


def test_a_full_disk_loses_no_figure_and_leaves_whole_files(scripted_bench, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    result = scripted_bench(
        before=lambda method: method == "load" and monkeypatch.setattr(os, "fsync", no_space)
    )
    assert result.exit_code == 1 and "report.json: No space left on device" in result.stderr
    assert "tokens a second, 8 clients" in result.stdout
    assert not json.loads((tmp_path / "report.json").read_text())["complete"]
    assert {path.name for path in tmp_path.iterdir()} == {"logs", "model", "report.json", "report.txt"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["27b-mxfp"], "27b-mxfp4"),
        (["./absent"], "no folder, hub name or preset"),
        (["27b-fp8", "--batch", "1,0"], "--batch takes whole numbers"),
        (["27b-fp8", "--prefill", "long"], "--prefill takes whole numbers"),
        (["27b-fp8", "--clients", "8,0"], "--clients takes whole numbers"),
        (["27b-fp8", "--sampling", "quen"], "give one of qwen"),
        (["27b-fp8", "--sampling", ""], "give one of qwen"),
        (["27b-fp8", "--sampling", "topk=3"], "'top_k'"),
        (["27b-fp8", "--sampling", "top_k=2.5"], "top_k takes a whole number"),
        (["27b-fp8", "--sampling", "top_p=0"], "top_p takes a number above 0"),
        (["27b-fp8", "--sampling", "temperature=nan"], "temperature takes"),
        (["27b-fp8", "--sampling", "qwen,min_p"], "min_p takes"),
        (["27b-fp8", "--load-sampling", "seed=1,seed=2"], "seed is given twice"),
        (["27b-fp8-mtp", "--acceptance", "0.8"], "at least 1"),
        (["27b-fp8-mtp", "--acceptance", "nan"], "at least 1"),
        (["27b-fp8", "--http", "--clients", "0"], "--http times only the load"),
        (["27b-fp8", "--http", "--context", "900"], "--http times only the load"),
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
