"""How figures get from a worker to /metrics. tests/serving/test_verdict.py reads that page on real servers."""

import json

import pytest
import yaml
from metrics_page import samples
from toy_project import ADD_100, ROOT, hook

from radiance_hooks.engine import board

TWO_PROCESSES = """
    import json, multiprocessing, os
    import prometheus_client, toy.core
    from prometheus_client import multiprocess
    from radiance_hooks.engine import runtime
    from radiance_hooks.hooks.draft_head import traffic
    from radiance_hooks.hooks.lifecycle import driver, metrics

    def work(pipe):
        runtime.engine.log.identity["rank"] = 3
        pipe.send(driver.describe(ready=True) | {"is_worker": True, "is_driver": False})
        pipe.recv()
        toy.core.f(1)
        traffic.Watch(range(10), least=0, window=4).count([1, 2, 3, 99])
        pipe.send(None)
        pipe.recv()

    def page():
        exporter.refresh()
        registry = prometheus_client.REGISTRY
        if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            multiprocess.MultiProcessCollector(registry := prometheus_client.CollectorRegistry())
        return prometheus_client.generate_latest(registry).decode()

    if __name__ == "__main__":
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context(os.environ["START"]).Process(target=work, args=(theirs,))
        worker.start()
        exporter = metrics.Exporter(runtime.engine, [[ours.recv()]])
        pages = [page()]
        ours.send(None), ours.recv()
        pages.append(page())
        ours.send(None), worker.join()
        print(json.dumps([*pages, page()]))
"""


@pytest.mark.parametrize(("start", "shared"), [("fork", False), ("spawn", True)])
def test_the_page_follows_a_worker_and_outlasts_it(project, start, shared):
    project.configure(ADD_100, hook("gone", ("toy.core:g", "wrap", "double")))
    folder = project.write("prometheus/keep", "").parent if shared else None
    done = project.run(TWO_PROCESSES, START=start, PROMETHEUS_MULTIPROC_DIR=folder)
    before, after, ended = json.loads(done.stdout)

    def states(page, name):
        found = samples(page, "radiance_hook_state")
        return {state: value for (hook, rank, state), value in found.items() if (hook, rank) == (name, "3")}

    assert states(before, "plus") == {"applied": 1} and states(before, "gone") == {"failed": 1}
    assert samples(before, "radiance_draft_list_coverage") == {}
    for page in after, ended:
        assert states(page, "plus") == {"applied": 0, "fired": 1}
        assert samples(page, "radiance_draft_list_coverage") == {("3",): 0.75}


def test_a_shorter_figure_replaces_a_longer_one_and_a_strangers_file_is_not_read(tmp_path):
    address = board.address()
    board.post("test", "key", "a long text" * 9)
    board.post("test", "key", 1)
    assert board.read(address)["test"] == {"key": 1}
    (tmp_path / "other").write_text('{"test": {}}\n')
    assert board.read(address | {"path": str(tmp_path / "other")}) is None
    board.forked()


def test_an_engine_that_cannot_answer_costs_only_the_metrics(project):
    done = project.run("""
        import asyncio, types, toy.core
        from radiance_hooks.hooks.lifecycle import front_end

        async def refuse(method, engine):
            raise Exception(f"'EngineCoreProc' object has no attribute {method!r}")

        async def serve(app):
            return "serving"

        core = types.SimpleNamespace(core_engines=[b"0"], _call_utility_async=refuse)
        app = types.SimpleNamespace(state=types.SimpleNamespace(engine_client=types.SimpleNamespace(engine_core=core)))
        print(asyncio.run(front_end.check_server(serve, None, (app,), {})))
    """)
    assert done.stdout == "serving\n"
    assert "radiance_answers" in project.events("metrics.unavailable", level="warning")[0]["reason"]


def test_the_kubernetes_example_fits_together():
    files = (ROOT / "examples" / "deployment").glob("*.yaml")
    parts = {part["kind"]: part for file in files for part in yaml.safe_load_all(file.read_text())}
    pod = parts["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    home = next(variable["value"] for variable in container["env"] if variable["name"] == "HOME")
    mount = next(mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == home)
    volume = next(volume for volume in pod["volumes"] if volume["name"] == mount)
    assert volume["persistentVolumeClaim"]["claimName"] == parts["PersistentVolumeClaim"]["metadata"]["name"]
    [scraped] = parts["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert {container["startupProbe"]["httpGet"]["port"], scraped["port"]} == {
        port["name"] for port in container["ports"]
    }
    [rule] = parts["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert 'radiance_hook_state{state="failed"}' in rule["expr"]
