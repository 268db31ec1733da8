import contextlib
import resource

import pytest


@pytest.fixture
def room_for(monkeypatch):
    """Inside it, writing a file beyond `size` bytes fails, as on a full disk."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # an import would leave half a .pyc file

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
