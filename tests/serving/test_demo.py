"""`radiance-hooks demo`, from this checkout and from installs outside it."""

import json
import re
import signal
import subprocess
import sys
import sysconfig
import time
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
import pytest
from rich.console import Console
from toy_project import ROOT
from typer.testing import CliRunner

from radiance_hooks.cli.main import app
from radiance_hooks.testing import private_environment
from radiance_hooks.testing.server import Server

DEMO = (sys.executable, "-m", "radiance_hooks", "demo")


def start(*command, **variables):
    environment = private_environment() | variables
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def read_until(process, pattern):
    return next(found for line in process.stderr if (found := re.search(pattern, line)))


def interrupt(process):
    """Ctrl-C. Returns stdout once the demo and all that it started have gone."""
    while not (children := psutil.Process(process.pid).children(recursive=True)):
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    return output


@pytest.mark.server
def test_keep_serves_until_ctrl_c_and_a_silent_hook_fails_the_demo():
    with start(*DEMO, "--keep") as kept, start(*DEMO, "--json", RADIANCE_HOOK_ATTN_QUANT="0") as silent:
        url = read_until(kept, r"Serving .* at (http://127\.0\.0\.1:\d+/v1)")[1]
        with urllib.request.urlopen(f"{url}/models") as response:
            assert json.load(response)["data"][0]["id"] == "tiny"
        assert "fused_quant and attn_quant fired" in interrupt(kept)
        output, errors = silent.communicate()
    assert (kept.returncode, silent.returncode) == (0, 1)
    assert json.loads(output)["hooks"]["fused_quant"] == "fired"
    assert "attn_quant did not fire" in errors


def test_ctrl_c_as_soon_as_the_demo_invites_it_is_a_clean_exit(monkeypatch):
    server, show = mock.Mock(), Console.print

    def interrupted(console, *texts, **options):
        show(console, *texts, **options)
        if "Ctrl-C stops it" in str(texts):
            raise KeyboardInterrupt

    monkeypatch.setattr("radiance_hooks.cli.demo._prepare", lambda folder: (server, "a mock"))
    monkeypatch.setattr("radiance_hooks.cli.demo._show", mock.Mock())
    monkeypatch.setattr("radiance_hooks.cli.demo.signal", mock.Mock())  # pytest keeps its own handlers
    monkeypatch.setattr(Console, "print", interrupted)
    server.complete.return_value = {"text": ""}
    assert CliRunner().invoke(app, ["demo", "--keep"], catch_exceptions=False).exit_code == 0
    server.process.wait.assert_not_called()
    server.stop.assert_called_once()


@pytest.mark.server
def test_ctrl_c_during_start_up_leaves_nothing_behind(tmp_path):
    with start(*DEMO, TMPDIR=str(tmp_path)) as demo:
        read_until(demo, "Starting vllm serve")
        interrupt(demo)
    assert demo.returncode == 130
    assert not list(tmp_path.glob("radiance-demo-*"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The `bin` of a new environment. It has our package of its own, and borrows everything else."""
    folder = tmp_path_factory.mktemp(request.param)
    source = f"radiance-hooks @ git+{ROOT.as_uri()}"
    if request.param == "wheel":
        subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
        [source] = folder.glob("*.whl")
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, folder / "env"], check=True)
    subprocess.run(
        ["uv", "pip", "install", "--quiet", "--no-deps", "--python", folder / "env", source], check=True
    )
    [site] = folder.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "radiance" not in entry.name and not (site / entry.name).exists():
            (site / entry.name).symlink_to(entry)
    return folder / "env" / "bin"


@pytest.mark.install
def test_an_install_outside_the_checkout_fires(installed, project):
    source = "import radiance_hooks, toy.core; print(toy.core.f(1), radiance_hooks.__file__)"
    command = (installed / "radiance-hooks", "run", "--", installed / "python", "-c", source)
    assert project.call(*command, PYTHONPATH=project.folder / "lib").stdout.startswith(
        f"102 {installed.parent}"
    )


@pytest.mark.server
@pytest.mark.matrix
@pytest.mark.install
def test_an_install_outside_the_checkout_passes_the_demo(installed, project):
    done = project.call(installed / "radiance-hooks", "demo", PYTHONPATH=None, RADIANCE_HOOKS_CONFIG=None)
    assert "fused_quant and attn_quant fired" in done.stdout


def test_ctrl_c_at_the_moment_of_the_launch_still_stops_the_server(tmp_path, monkeypatch):
    launch, started = subprocess.Popen, []

    def interrupted(command, **options):
        started.append(launch(["sleep", "30"], **options))
        signal.raise_signal(signal.SIGINT)
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Server("model", folder=tmp_path):
        pass
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert started[0].poll() == -signal.SIGTERM
