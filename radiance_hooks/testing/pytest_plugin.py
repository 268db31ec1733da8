"""The `radiance` fixture, for authors of hooks. pytest loads this wherever the package is installed."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

import radiance_hooks


class Harness:
    """Installs hooks in the test's own process. They are removed when the test ends."""

    def __init__(self, folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        self._folder, self._monkeypatch = folder, monkeypatch

    def install(
        self, config: str | os.PathLike[str] | None = None, *, text: str = "", **variables: str
    ) -> None:
        """Install a config file, or `text`, with the given variables. A hook that cannot be applied raises."""
        if text:
            config = self._folder / "hooks.toml"
            config.write_text(text, encoding="utf-8")
        defaults = {"RADIANCE_LOG": str(self._folder / "events.jsonl"), "RADIANCE_STRICT": "1"}
        for name, value in (defaults | variables).items():
            self._monkeypatch.setenv(name, value)
        radiance_hooks.install(config)

    def events(self, event: str | None = None, **fields: Any) -> list[dict[str, Any]]:
        """The events so far, or those with the given name and fields."""
        from radiance_hooks.engine import records

        return records.select(self._folder / "events.jsonl", event, fields)

    def assert_fired(self, hook: str) -> None:
        status = radiance_hooks.status().get(hook)
        if status is None or status.state != "fired":
            raise AssertionError(f"the hook {hook} has not fired: {status or 'it is not installed'}")


@pytest.fixture
def radiance(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Iterator[Harness]:
    """Install hooks for one test, and read their events."""
    for name in [name for name in os.environ if name.startswith("RADIANCE_")]:
        monkeypatch.delenv(name)
    yield Harness(tmp_path_factory.mktemp("radiance"), monkeypatch)
    radiance_hooks.uninstall()
