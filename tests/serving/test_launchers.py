"""Real servers under another launcher, with required hooks for each of vLLM's processes."""

import os

import pytest
from toy_project import OPENTELEMETRY, RUN, hook

from radiance_hooks import boot
from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.server import ServerError

pytestmark = pytest.mark.server

PROMETHEUS = ("vllm.v1.metrics.loggers:PrometheusStatLogger.__init__", "wrap", "passing:through")
SCHEDULER = ("vllm.v1.core.sched.scheduler:Scheduler.__init__", "wrap", "passing:through")
WORKER = ("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", "wrap", "passing:through")
HOOKS = {
    "in_api": (PROMETHEUS, "api"),
    "in_engine": (SCHEDULER, "engine"),
    "in_worker": (WORKER, "worker"),
    "any_api": (PROMETHEUS, "any"),
    "any_engine": (SCHEDULER, "any"),
}


@pytest.fixture
def serve(checkpoint, server, project):
    project.write(
        "conf/passing.py", "def through(wrapped, _, args, kwargs):\n    return wrapped(*args, **kwargs)"
    )

    def make(*launchers, hooks=HOOKS, path=()):
        project.configure(
            *(hook(n, patch, process=where, affects_graph=False) for n, (patch, where) in hooks.items())
        )
        env = {
            "RADIANCE_HOOKS_CONFIG": str(project.config),
            "RADIANCE_LOG": str(project.log),
            "RADIANCE_REQUIRE": ",".join(hooks),
            "RADIANCE_HOOKS_PORT": "tcp://127.0.0.1:8000",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        }
        made = server(checkpoint("bf16"), "--enforce-eager", hooks=False, env=env, path=path)
        made.command[:0] = launchers
        return made

    return make


def fired_in(project):
    return {name: {record["pid"] for record in project.events("hook.fired", hook=name)} for name in HOOKS}


@pytest.mark.parametrize(
    "launchers",
    [
        pytest.param((*OPENTELEMETRY, *RUN), id="ours inside"),
        pytest.param((*RUN, *OPENTELEMETRY), id="ours outside", marks=pytest.mark.matrix),
    ],
)
def test_under_opentelemetry_every_process_fires_its_own_hooks(serve, project, launchers):
    with serve(*launchers) as running:
        front_end = running.process.pid
    pids = fired_in(project)
    assert pids["in_api"] == pids["any_api"] == {front_end}
    assert len(pids["in_engine"]) == 1 and pids["in_engine"] == pids["in_worker"] != {front_end}
    assert [
        record for record in project.events(level="warning") if record.get("hook") in (None, *HOOKS)
    ] == []
    project.cli("report", project.log, "--require", ",".join(HOOKS))
    project.cli("report", running.output_file, "--require", ",".join(HOOKS))


@pytest.mark.matrix
def test_the_plugin_steps_in_where_another_sitecustomize_hides_ours(serve, project):
    other = project.write("other/sitecustomize.py", "")
    with serve(path=[other.parent, boot.shim_folder()]) as running:
        front_end = running.process.pid
    assert all(fired_in(project).values())
    [late] = project.events("hooks.late")
    assert late["pid"] == front_end and os.fspath(other) in late["reason"]


@pytest.mark.matrix
def test_a_required_hook_that_the_api_process_never_fires_stops_the_server(serve):
    unused = ("vllm.v1.core.sched.scheduler:Scheduler.reset_prefix_cache", "wrap", "passing:through")
    made = serve(*RUN, hooks={"elsewhere": (SCHEDULER, "api"), "nowhere": (unused, "any")})
    with pytest.raises(ServerError), made:
        pass
    [error, *_] = [
        line for line in made.output().splitlines() if "HookError: RADIANCE_REQUIRE is not met" in line
    ]
    assert "elsewhere did not fire in the API process" in error
    assert "nowhere did not fire in the API process" in error and "worker 0" in error


@pytest.mark.matrix
def test_an_offline_program_is_its_own_api_process(checkpoint, project):
    unused = ("vllm.v1.core.sched.scheduler:Scheduler.reset_prefix_cache", "wrap", "double")
    project.write(
        "conf/passing.py", "def through(wrapped, _, args, kwargs):\n    return wrapped(*args, **kwargs)"
    )
    project.configure(hook("fires", SCHEDULER, process="any"), hook("idle", unused, process="any"))
    done = project.run(
        f"""
        from vllm import LLM

        if __name__ == "__main__":
            LLM({str(checkpoint("bf16"))!r}, enforce_eager=True, max_model_len=128, max_num_seqs=2,
                kv_cache_memory_bytes=32 << 20, gpu_memory_utilization=0.02)
        """,
        code=1,
        **cpu_environment(),
        RADIANCE_REQUIRE="fires,idle",
    )
    assert "not met: idle did not fire" in done.stderr and "fires did not fire" not in done.stderr
