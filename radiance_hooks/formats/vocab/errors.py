"""What a list or a text raises if it cannot be used."""

import re
from pathlib import Path

_FOREIGN = {
    rb"\x1f\x8b": "compressed with gzip. Unpack it",
    rb"BZh\d1AY": "compressed with bzip2. Unpack it",
    rb"\xfd7zXZ": "compressed with xz. Unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    rb"PK\x03\x04": "a zip archive, such as an .npz or .xlsx file. Export its content",
    rb"PAR1[\0-\x1f]": "a Parquet file. Export its content",
    rb"ARROW1\0|\xff{4}": "an Arrow file. Export its content",
    rb'.{4}\0{4}\{"': "a safetensors file. Export its content",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


class VocabError(ValueError):
    """A list or a text cannot be used. The message names the file, and the line if there is one."""


def refuse_foreign_format(path: Path, start: bytes) -> None:
    """Name the format of a file that begins with `start`, where an error about its text would only puzzle."""
    for signature, kind in _FOREIGN.items():
        if re.match(signature, start, re.DOTALL):
            raise VocabError(f"{path} is {kind} first")
