import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run_script():
    """Runs a file in a child process, by default with the interpreter off. Returns the JSON that it ends with."""

    def run(file, *arguments, environment=None):
        environment = environment or os.environ | {"TRITON_INTERPRET": "0"}
        path = filter(None, [str(ROOT), str(ROOT / "kernels"), environment.get("PYTHONPATH")])
        environment = environment | {"PYTHONPATH": os.pathsep.join(path)}
        child = subprocess.run(
            [sys.executable, file, *arguments], env=environment, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stderr
        return json.loads(child.stdout.splitlines()[-1])

    return run
