"""Test tiers: plain tests, `server` tests, the full matrix (`--matrix`) and tests that need a card."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HAS_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="also run the full matrix")


def pytest_collection_modifyitems(config, items):
    absent = {"matrix"} - ({"matrix"} if config.getoption("--matrix") else set())
    absent |= set() if HAS_GPU else {"gpu"}
    left_out = [item for item in items if absent & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    # The slow files go first, so that parallel workers finish together.
    with_servers = {item.path for item in items if item.get_closest_marker("server")}
    items.sort(key=lambda item: item.path not in with_servers)


@pytest.fixture(scope="session")
def device():
    """Where kernels run: the card, or the CPU under the mended interpreter."""
    if HAS_GPU:
        return "cuda"
    from radiance_hooks.testing import interpreter

    interpreter.install()
    return "cpu"


@pytest.fixture(scope="session")
def run_script(pytestconfig):
    """Runs a file in a child process, by default with the interpreter off. Returns the JSON that it ends with."""

    def run(file, *arguments, environment=None):
        environment = environment or os.environ | {"TRITON_INTERPRET": "0"}
        path = filter(None, [*map(str, pytestconfig.getini("pythonpath")), environment.get("PYTHONPATH")])
        environment = environment | {"PYTHONPATH": os.pathsep.join(path)}
        child = subprocess.run(
            [sys.executable, file, *arguments], env=environment, capture_output=True, text=True, timeout=600
        )
        assert child.returncode == 0, child.stderr
        return json.loads(child.stdout.splitlines()[-1])

    return run


@pytest.fixture(scope="session", autouse=True)
def vllm_cache(request, tmp_path_factory, run_script):
    """All tests share one vLLM cache, as on one host. Filling it first saves each CPU server a process."""
    if os.environ.get("VLLM_CACHE_ROOT"):
        return
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("cache"))
    if not HAS_GPU and any(item.get_closest_marker("server") for item in request.session.items):
        from radiance_hooks.testing import cpu_environment

        run_script(Path(__file__).with_name("inspect_models.py"), environment=cpu_environment())


@pytest.fixture
def project(tmp_path):
    """A folder with a toy package and a config, and a way to run real Python processes against them."""
    from toy_project import Project

    return Project(tmp_path)
