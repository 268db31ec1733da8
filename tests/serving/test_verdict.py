"""What a real server says of itself."""

import json

import pytest
from metrics_page import samples

from radiance_hooks import __version__
from radiance_hooks.engine import records, versions
from radiance_hooks.testing.server import model_classes

pytestmark = pytest.mark.server
NO_PROBES = {"RADIANCE_HOOKS_CONFIG": ""}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((1, ("--disable-log-stats",)), id="one rank"),
        pytest.param((1, ("--api-server-count", "2")), id="two API servers", marks=pytest.mark.matrix),
        pytest.param((2, ("-tp", "2")), id="two ranks", marks=pytest.mark.matrix),
    ],
)
def healthy(request, checkpoint, server):
    ranks, arguments = request.param
    with server(checkpoint(), "--enforce-eager", *model_classes("nvidia"), *arguments, env=NO_PROBES) as made:
        made.complete("Hello", max_tokens=2)
        made.ranks, made.metrics = ranks, made.get("/metrics")
    return made


def test_a_healthy_server_prints_only_its_verdict(healthy):
    [shown] = records.select(healthy.output_file, None, {})
    assert max(len(line) for line in healthy.output().splitlines() if "[radiance " in line) <= 100
    assert [shown] == healthy.events("hooks.ready", level="info", version=__version__, failed={})
    fired = {record["hook"] for record in healthy.events("hook.fired")} - {"lifecycle", "compile_key"}
    assert set(shown["active"]) == fired == {"fused_quant", "attn_quant"}
    assert shown["verdict"] == "Active hooks: attn_quant, fused_quant."
    assert "MTP" in shown["inactive"]["draft_head"]


def test_report_reads_the_same_from_the_console_and_from_the_log(healthy, project):
    def read(log):
        found = json.loads(
            project.cli("report", log, "--json", "--strict", "--require", "fused_quant").stdout
        )
        workers = {
            process["rank"]: {name: hook["state"] for name, hook in process["hooks"].items()}
            for process in found["processes"]
            if process["rank"] is not None
        }
        return workers, {key: found[key] for key in ("verdict", "active", "inactive", "failed", "version")}

    workers, verdict = read(healthy.output_file)
    assert (workers, verdict) == read(healthy.log_file)
    assert sorted(workers) == list(range(healthy.ranks))
    assert verdict.items() <= healthy.events("hooks.ready")[0].items()


def test_the_metrics_have_each_ranks_states_and_the_build(healthy):
    summaries = [record for record in healthy.events("hook.summary", at="ready") if "rank" in record]
    assert len({record["rank"] for record in summaries}) == healthy.ranks
    expected = {(record["hook"], str(record["rank"]), record["state"]): 1 for record in summaries}
    assert samples(healthy.metrics, "radiance_hook_state") == expected
    assert samples(healthy.metrics, "radiance_build_info") == {(__version__, versions.installed("vllm")): 1}


def test_check_predicts_the_verdict(healthy, checkpoint, project):
    """The R9700 is like the CPU platform in that the hooks are off by default on it, and its FP8 kernels can run."""
    switches = {
        name: value for name, value in healthy.environment.items() if name.startswith("RADIANCE_HOOK")
    }
    arguments = (
        checkpoint(),
        "--card",
        "r9700",
        "--json",
        "--no-advice",
        "--",
        "--enforce-eager",
        "-tp",
        healthy.ranks,
    )
    predicted = json.loads(project.cli("check", *arguments, **switches).stdout)["hooks"]
    [ready] = healthy.events("hooks.ready")
    assert {hook["name"] for hook in predicted if hook["fires"]} == {"lifecycle", *ready["active"]}
    hooks = {hook["name"]: hook for hook in predicted}
    assert (
        hooks["attn_quant"]["layers"]
        == healthy.events("hook.applied", hook="attn_quant", model="target")[0]["layers"]
    )
    for name in "draft_head", "w4a16", "lean_step", "moe_block":
        assert hooks[name]["reason"] == ready["inactive"][name].partition(". Set RADIANCE_HOOK")[0]


@pytest.mark.matrix
def test_each_replica_has_its_verdict_and_its_metrics(checkpoint, server):
    env = NO_PROBES | {"VLLM_CPU_SIM_MULTI_NUMA": "1"}  # or each replica needs a NUMA node of its own
    with server(checkpoint(), "--enforce-eager", *model_classes("nvidia"), "-dp", "2", env=env) as made:
        states = samples(made.get("/metrics"), "radiance_hook_state")
    assert sorted(ready["processes"][0].get("dp_rank", 0) for ready in made.events("hooks.ready")) == [0, 1]
    assert {labels[1:] for labels in states if labels[0] == "fused_quant"} == {
        ("0/0", "fired"),
        ("1/0", "fired"),
    }


@pytest.mark.matrix
@pytest.mark.parametrize(("trying", "active"), [("0", []), ("1", ["attn_quant", "fused_quant"])])
def test_a_source_build_runs_as_stock_unless_the_hooks_are_tried(checkpoint, server, project, trying, active):
    metadata = project.write("next/vllm-0.1.dev1.dist-info/METADATA", "Name: vllm\nVersion: 0.1.dev1\n")
    options = {"env": NO_PROBES | {"RADIANCE_UNTESTED_VLLM": trying}, "path": [metadata.parent.parent]}
    with server(checkpoint(), "--enforce-eager", *model_classes("nvidia"), **options) as made:
        made.complete("Hello", max_tokens=2)
    warning, ready = records.select(made.output_file, None, {})
    assert (warning["event"], warning["level"]) == ("vllm.untested", "warning")
    assert (ready["vllm"], ready["active"], ready["failed"]) == ("0.1.dev1", active, {})
    assert ("runs as stock" in ready["verdict"]) == (not active)
