"""Turns a user's bytes into text: UTF-8, or UTF-16 where a byte-order mark says so.

The engine reads its config with this as a server starts, so it imports only what the engine needs anyway.
"""

import io
import json
from typing import Any


def encoding_of(start: bytes) -> str:
    """The codec for a file that begins with `start`. The codec drops the byte-order mark."""
    # Given more than the mark, json would take the NUL bytes that begin a truncated log for UTF-32.
    return json.detect_encoding(start[:3])


def decode(data: bytes, errors: str = "strict") -> str:
    """All of a file as text, with its line endings unchanged."""
    return data.decode(encoding_of(data), errors)


def reader(stream: Any, errors: str = "strict") -> io.TextIOWrapper:
    """A buffered binary stream as text, with every line ending read as a newline. Closing it closes `stream`."""
    return io.TextIOWrapper(stream, encoding_of(stream.peek(3)), errors)
