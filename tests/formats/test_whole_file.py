import errno
import os
from pathlib import Path

import pytest

from radiance_hooks import whole_file


def test_a_failed_write_changes_none_of_the_files(tmp_path, room_for):
    old, new = tmp_path / "old", tmp_path / "new"
    old.write_text("old")
    with pytest.raises(OSError) as raised, room_for(10):
        whole_file.write_all({old: "fits", new: "x" * 11})
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(new))
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "old"


def test_links_permissions_and_long_names_survive(tmp_path):
    real, link = tmp_path / "made" / ("n" * 255), tmp_path / "link"
    whole_file.write(real, b"old")
    real.chmod(0o600)
    link.symlink_to(real)
    whole_file.write(link, "grüß")
    assert link.is_symlink() and real.read_bytes() == "grüß".encode()
    assert real.stat().st_mode & 0o777 == 0o600


def test_what_cannot_be_replaced_is_named(tmp_path):
    whole_file.write(file := tmp_path / "file", "old", overwrite=False)
    with pytest.raises(FileExistsError):
        whole_file.write(file, "new", overwrite=False)
    with pytest.raises(IsADirectoryError):
        whole_file.write_all({file: "new", tmp_path: "new"})
    with pytest.raises(NotADirectoryError):
        whole_file.write(file / "below", "new")
    assert file.read_text() == "old"


def test_pipes_and_open_descriptors_are_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as other_end:
        whole_file.write(pipe, "through")
        assert other_end.read() == b"through"
    with (tmp_path / "redirected").open("ab", buffering=0) as redirected:
        redirected.write(b"a")
        whole_file.write(Path(f"/dev/fd/{redirected.fileno()}"), "b")
        redirected.write(b"c")
    assert (tmp_path / "redirected").read_text() == "abc"
