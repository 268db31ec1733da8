"""A copy of the installed vLLM with edits, as a later release might have them."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

from packaging.version import Version

from radiance_hooks import boot
from radiance_hooks.engine import config
from radiance_hooks.engine.versions import SUPPORTED

NEWEST = SUPPORTED[-1]
_MINOR = Version(NEWEST).minor
PATCH, NEXT, FAR = f"0.{_MINOR}.1", f"0.{_MINOR + 1}.0", f"0.{_MINOR + 2}.0"


def numbered(folder, version):
    """On `PYTHONPATH`, the folder gives whichever vLLM is found this version."""
    (metadata := folder / f"vllm-{version}.dist-info" / "METADATA").parent.mkdir(parents=True)
    metadata.write_text(f"Name: vllm\nVersion: {version}\n")
    return folder


class Copy:
    """Its files are links to the installed ones until they are edited, and so are their compiled forms."""

    def __init__(self, folder, version=NEXT):
        self.folder = numbered(folder, version)
        installed = Path(importlib.util.find_spec("vllm").origin).parent
        shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)

    def replace(self, file, old, new):
        text = (path := self.folder / "vllm" / file).read_text()
        assert old in text, f"{file} no longer has {old!r}"
        self._write(path, text.replace(old, new))
        return self

    def rename(self, old, new):
        """Wherever the word occurs."""
        paths = [path for path in self.folder.glob("vllm/**/*.py") if old in path.read_text()]
        assert paths, f"vLLM no longer has {old}"
        for path in paths:
            self._write(path, re.sub(rf"\b{old}\b", new, path.read_text()))
        return self

    def _write(self, path, text):
        for stale in (path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")):
            stale.unlink()
        path.write_text(text)


def checkout_without_newest_record(folder):
    """Returns the shim of a checkout to which the installed vLLM is the next release."""
    ignored = shutil.ignore_patterns(f"{NEWEST}.json")
    shutil.copytree(config.PACKAGE, folder / "radiance_hooks", copy_function=os.symlink, ignore=ignored)
    shutil.copy(config.BUNDLED, folder)
    return shutil.copytree(boot.shim_folder(), folder / "sitecustomize")
