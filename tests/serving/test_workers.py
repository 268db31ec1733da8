"""Every process of a real server has the hooks, or start-up stops."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fused_sites import EVERY_SITE

from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.server import ServerError

pytestmark = pytest.mark.server


def refusal(server):
    with pytest.raises(ServerError), server:
        pass
    return server.output()


@pytest.fixture(scope="module")
def refusals(checkpoint, server):
    estranged = server(
        checkpoint(), "--enforce-eager", "-tp", "2", env={"RADIANCE_HOOK_ESTRANGED_WORKERS": "1"}
    )
    unmet = server(checkpoint("bf16"), "--enforce-eager", env={"RADIANCE_REQUIRE": "lifecycle,fused_quant"})
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(refusal, (estranged, unmet)))


@pytest.mark.matrix
def test_workers_that_disagree_are_named(refusals):
    [error, *_] = [line for line in refusals[0].splitlines() if "HookError: the workers do not agree" in line]
    assert "worker 0 (pid" in error and "has no hooks" in error
    assert (
        "worker 1 (pid" in error and "differs in the hook fused_quant" in error and '"silu": false' in error
    )


@pytest.mark.matrix
def test_a_required_hook_that_does_not_fire_stops_start_up(refusals):
    [error, *_] = [
        line for line in refusals[1].splitlines() if "HookError: RADIANCE_REQUIRE is not met" in line
    ]
    assert "fused_quant did not fire in worker 0" in error and "in_proj_qkvz is not quantised" in error
    assert "lifecycle did not fire" not in error


@pytest.fixture(scope="module")
def other_ways_in(checkpoint, server, run, tmp_path_factory):
    require = {"RADIANCE_REQUIRE": "fused_quant,attn_quant"}
    fresh_cache = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}  # so that the model is inspected
    forked = require | fresh_cache | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    pipeline = server(checkpoint(), "--enforce-eager", "-pp", "2", env=forked)
    plugin = server(checkpoint(), "--enforce-eager", env=require | {"RADIANCE_HOOKS": "1"})
    del plugin.environment["PYTHONPATH"]
    return run(pipeline, plugin)


@pytest.mark.matrix
def test_forked_pipeline_stages_each_fire_what_applies_to_them(other_ways_in, project):
    pipeline, plugin = other_ways_in
    assert pipeline.sites(rank=0) == {"add_rms", "silu", "gdn"}
    assert pipeline.sites(rank=1) == EVERY_SITE
    assert pipeline.agrees_with(plugin)
    project.cli("report", pipeline.log_file, "--require", "fused_quant,attn_quant")
    assert "rank 1" in project.cli("report", "-", "--require", "attn_quant", input=pipeline.output).stdout


@pytest.mark.matrix
def test_the_inspection_subprocess_is_hooked(other_ways_in):
    events = other_ways_in[0].events
    front_end = events()[0]["pid"]
    workers = {record["pid"] for record in events() if "rank" in record}
    importers = {record["pid"] for record in events("hook.applied", hook="attn_quant", verb="wrap")}
    assert importers - workers - {front_end}
    assert len({record["run_id"] for record in events()}) == 1


@pytest.mark.matrix
def test_the_plugin_alone_hooks_a_server(other_ways_in):
    assert other_ways_in[1].sites() == EVERY_SITE


@pytest.mark.matrix
def test_under_lora_every_site_stays_stock(checkpoint, project):
    project.write(
        "lora.py",
        """
        import sys, radiance_hooks
        from vllm import LLM
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        def stop(*args):  # LoRA's own kernels need a card, and our steps have run by now
            raise SystemExit

        GPUModelRunner.load_lora_model = stop
        LLM(sys.argv[1], enable_lora=True, enforce_eager=True, max_model_len=128, gpu_memory_utilization=0.02)
        """,
    )
    on = {
        "RADIANCE_HOOK_FUSED_QUANT": "1",
        "RADIANCE_HOOK_ATTN_QUANT": "1",
        "RADIANCE_HOOK_GDN_MERGE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    project.call(
        sys.executable, "lora.py", checkpoint(), RADIANCE_HOOKS_CONFIG=None, **cpu_environment() | on
    )
    for hook in ("fused_quant", "attn_quant", "gdn_merge"):
        assert not project.events("hook.applied", hook=hook, verb="post_load")
        assert "LoRA is enabled" in project.events("hook.summary", hook=hook, state="skipped")[0]["reason"]


RAY_DRIVER = """
    import os, sys

    if __name__ == "__main__":
        # The cluster is started first, and like a real one it knows nothing of the driver's variables.
        ours = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("RADIANCE_")}
        os.environ["RADIANCE_CPU_PLATFORM"] = "1"
        if sys.argv[2] == "plugin":
            ours["PYTHONPATH"] = os.environ.pop("PYTHONPATH")
        import ray

        ray.init(include_dashboard=False, num_cpus=2, object_store_memory=100 << 20)
        os.environ.update(ours)
        from vllm import LLM, SamplingParams

        engine = LLM(
            sys.argv[1], distributed_executor_backend="ray", enforce_eager=True, max_model_len=128,
            max_num_seqs=2, kv_cache_memory_bytes=32 << 20, gpu_memory_utilization=0.02,
        )
        engine.generate("Hello", SamplingParams(max_tokens=2))
        print("driver", os.getpid())
        engine.llm_engine.engine_core.shutdown()
        ray.shutdown()
"""


@pytest.mark.parametrize("way_in", ["plugin", pytest.param("shim", marks=pytest.mark.matrix)])
def test_variables_reach_ray_workers(checkpoint, project, way_in):
    """Ray's defaults reach beyond the machine. It runs with them off, in a namespace that has only loopback."""
    home = project.write("home/ray_bootstrap_config.yaml", "{}").parent
    private = {"HOME": home, "RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    private |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_OVERRIDE_RESOURCES": '{"NPU": 2}'}
    ours = {
        "RADIANCE_HOOK_FUSED_QUANT": "1",
        "RADIANCE_HOOK_FUSED_QUANT__SILU": "0",
        "RADIANCE_HOOKS_CONFIG": None,
    }
    ours |= {"RADIANCE_REQUIRE": "fused_quant", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    isolated = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    driver = project.write("driver.py", RAY_DRIVER)
    done = project.call(
        *isolated, sys.executable, driver, checkpoint(), way_in, **cpu_environment() | private | ours
    )
    fired = project.events("hook.fired", hook="fused_quant", rank=0)
    assert {record["site"] for record in fired} == {"add_rms", "gdn"}
    assert f"driver {fired[0]['pid']}\n" not in done.stdout
    shown = json.loads(project.cli("report", project.log, "--json", "--require", "fused_quant").stdout)
    assert shown["runs"] == [fired[0]["run_id"]]
    assert {process["pid"] for process in shown["processes"]} == {
        record["pid"] for record in project.events()
    }
