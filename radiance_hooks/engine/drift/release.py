"""A vLLM release as text: installed, in a folder, or still in its wheel."""

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from radiance_hooks.engine import references, versions


class ReleaseError(Exception):
    """The path holds no vLLM that can be read."""


@dataclass(frozen=True)
class Release:
    location: str
    version: str
    files: frozenset[str]  # such as "vllm/envs.py"
    read: Callable[[str], bytes]

    @classmethod
    def installed(cls) -> Self | None:
        spec = references.find_spec("vllm")
        if spec is None or spec.origin is None:
            return None
        return cls._in_folder(Path(spec.origin).parent.parent, versions.installed("vllm"))

    @classmethod
    def at(cls, path: Path) -> Self:
        if path.is_dir():
            for root in (path, path.absolute().parent if path.absolute().name == "vllm" else path):
                if (root / "vllm" / "__init__.py").is_file():
                    return cls._in_folder(root)
            raise ReleaseError(f"{path} holds no vllm package")
        try:
            wheel = zipfile.ZipFile(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise ReleaseError(f"cannot read {path} as a wheel: {error}") from None
        if "vllm/__init__.py" not in wheel.namelist():
            raise ReleaseError(f"{path} is not a wheel of vLLM")
        return cls._of(str(path), wheel.namelist(), wheel.read)

    def sources(self) -> Iterator[tuple[str, bytes]]:
        """Every module's name and text."""
        for file in sorted(self.files):
            if file.startswith("vllm/") and file.endswith(".py"):
                yield file.removesuffix(".py").removesuffix("/__init__").replace("/", "."), self.read(file)

    @classmethod
    def _in_folder(cls, root: Path, version: str | None = None) -> Self:
        found = [
            *(root / "vllm").rglob("*.py"),
            *(root / "vllm").rglob("*.so"),
            *root.glob("vllm-*.dist-info/*"),
        ]
        files = [file.relative_to(root).as_posix() for file in found]
        return cls._of(str(root), files, lambda file: (root / file).read_bytes(), version)

    @classmethod
    def _of(
        cls, location: str, files: list[str], read: Callable[[str], bytes], version: str | None = None
    ) -> Self:
        for file in files if version is None else ():
            if re.fullmatch(r"vllm-[^/]*\.dist-info/METADATA|vllm/_version\.py", file):
                stated = re.search(
                    rb"^(?:Version: |__version__ = (?:version = )?['\"])([\w.+]+)", read(file), re.M
                )
                version = stated[1].decode() if stated else version
        if version is None:
            raise ReleaseError(
                f"{location} does not state its version: give a wheel, or a folder it is unpacked in"
            )
        return cls(location, version, frozenset(files), read)
