import io

import pytest

from radiance_hooks import text

LINES = "grüß\r\n你好\n"


@pytest.mark.parametrize(
    "data",
    [LINES.encode(), *(f"\ufeff{LINES}".encode(codec) for codec in ("utf-8", "utf-16-le", "utf-16-be"))],
)
def test_files_open_as_editors_save_them(data):
    assert text.decode(data) == LINES
    assert list(text.reader(io.BufferedReader(io.BytesIO(data)))) == ["grüß\n", "你好\n"]


@pytest.mark.parametrize("content", ["", "7", "7\n", "\0\0\0\0a log that was truncated in place\n"])
def test_a_file_without_a_mark_is_utf_8(content):
    assert text.decode(content.encode()) == content


def test_other_bytes_raise_unless_the_caller_allows_them():
    with pytest.raises(UnicodeDecodeError):
        text.decode(b"caf\xe9")
    assert text.decode(b"caf\xe9", "replace") == "caf\ufffd"
