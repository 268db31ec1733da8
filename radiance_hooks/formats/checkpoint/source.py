"""The files behind a weight stream, which itself carries only names and tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.folder import list_entries
from radiance_hooks.formats.checkpoint.shards import Entry, header_mentions

if TYPE_CHECKING:
    import torch

Weights = Iterable[tuple[str, "torch.Tensor"]]
Stream = Iterator[tuple[str, "torch.Tensor"]]


@dataclass
class Source:
    """Headers are parsed only when asked for, so an ordinary load never pays for that."""

    location: str
    files: Sequence[str] = ()
    prefix: str = ""  # what the loader puts before each name in the files
    filtered: Callable[[str], bool] = lambda name: False  # might the loader have left this tensor out?

    @cached_property
    def readable(self) -> bool:
        """False for object storage and for pickled weights, which only the stream can read."""
        return bool(self.files) and all(
            file.endswith(".safetensors") and Path(file).is_file() for file in self.files
        )

    def may_hold(self, mark: str) -> bool:
        """Whether a tensor's name may contain `mark`. Searching headers costs far less than parsing them."""
        return not self.readable or bool(self._mentioning(mark))

    def _mentioning(self, mark: str) -> list[Path]:
        files = map(Path, self.files if self.readable else ())
        return [file for file in files if header_mentions(file, mark.encode())]

    def entries_near(self, mark: str) -> list[Entry]:
        """The tensors of each file that mentions `mark`."""
        entries = list_entries(self._mentioning(mark))
        return [e._replace(name=self.prefix + e.name) for e in entries] if self.prefix else entries

    @cached_property
    def entries(self) -> list[Entry]:
        return self.entries_near("")

    @cached_property
    def catalog(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.entries}

    def error(self, tensor: str, problem: str) -> CheckpointError:
        files = " and ".join(str(entry.file) for entry in self.entries if entry.name == tensor)
        return CheckpointError.about(tensor, files or self.location, problem)

    def explain(self, failure: Exception) -> None:
        """Raise a better error than a loader's `failure`, if a damaged file lies behind it."""
        if not isinstance(failure, CheckpointError):
            try:
                _ = self.entries
            except CheckpointError as error:
                raise error from failure
