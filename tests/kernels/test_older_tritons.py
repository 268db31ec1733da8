"""Every kernel compiles with the supported releases of Triton that are older than the installed one."""

import os
import subprocess
import sys

import pytest

from radiance_hooks.testing.releases import release_path


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.6.0", "3.7.1"])
def test_the_kernels_compile(version, pytestconfig, tmp_path):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(release_path(version, "triton"))}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
        )

    assert python("-c", "import triton; print(triton.__version__)").stdout.strip() == version
    tests = python("-m", "pytest", "--matrix", "-m", "cross_compile", "--basetemp", tmp_path)
    assert tests.returncode == 0, tests.stdout + tests.stderr
