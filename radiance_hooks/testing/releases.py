"""Other releases of vLLM or Triton, without their dependencies. On `PYTHONPATH`, one hides the installed one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def release_path(version: str, package: str = "vllm") -> Path:
    """The folder that holds the official wheel of `version`. uv fetches it the first time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "radiance_hooks", package)
    folder = cache / version
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        uv = shutil.which("uv")
        if uv is None:
            raise RuntimeError(f"fetching {package} {version} needs uv on PATH")
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            unpacked = Path(scratch, version)
            command = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
            subprocess.run([*command, "--target", str(unpacked), f"{package}=={version}"], check=True)
            if not folder.is_dir():
                unpacked.rename(folder)
    return folder
