"""The manual, against the code."""

import re
import runpy
import tomllib
from types import SimpleNamespace

import pytest
from toy_project import ROOT

from radiance_hooks.engine import parse, switches

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOML = """
[hooks.listed]
summary = "Either | or."
requires = ["vllm>=0.33", "triton>=3.6"]
aliases = { OLD = ["mark", "enabled"] }
patch = [{ target = "a", call = "b:c" }]

[hooks.listed.options]
mark = "#"  # starts a # comment
bare = 1

[hooks.inline]
enabled = "auto"
requires = ["vllm>=0.32,!=0.33.0"]
after = ["listed"]
options = { limit = 2.5 }  # seconds
patch = [{ target = "a", call = "b:c" }]
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # so that the script's change to sys.path is undone
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "hooks_page.py")))


def test_the_hooks_page_is_up_to_date(script):
    page = (ROOT / "docs" / "hooks.md").read_text()
    assert script.refreshed(page) == page, "run: python scripts/hooks_page.py"
    assert script.refreshed(page.replace("| auto |", "| off |")) == page
    with pytest.raises(SystemExit, match="needs these two lines"):
        script.refreshed(page.replace(script.END, ""))


def test_the_reference_shows_releases_comments_and_aliases(script):
    hooks = parse.lay_over({}, "hooks.toml", tomllib.loads(TOML))
    lines = script.reference(list(hooks.values()), script.comments_in(TOML)).splitlines()
    assert [line for line in lines if line.startswith("| `")] == [
        r"| `listed` | on | 0.33 to 0.36, with `triton>=3.6` | Either \| or. | |",
        "| `inline` | auto | 0.32, 0.34, 0.35, 0.36 | | `listed` |",
        '| `listed` | `mark` | `"#"` | starts a # comment |',
        "| `listed` | `bare` | `1` | |",
        "| `inline` | `limit` | `2.5` | seconds |",
        "| `OLD` | `listed` | sets `mark`, and switches it on |",
    ]


def test_the_figures_are_those_that_check_quotes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    script = runpy.run_path(str(ROOT / "scripts" / "figures.py"))
    for page in script["PAGES"]:
        assert script["refreshed"](page) == page.read_text(), "run: python scripts/figures.py"


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"


def test_every_event_and_variable_is_listed():
    sources = "".join(file.read_text() for file in (ROOT / "radiance_hooks").rglob("*.py"))
    emitted = set(re.findall(r'emit\(\s*[\w"]+,\s*"([\w.]+)"', sources))
    listed = set(re.findall(r"(?m)^\| `(\w+\.\w+)` \|", (ROOT / "docs" / "events.md").read_text()))
    assert emitted == listed
    configuration = (ROOT / "docs" / "configuration.md").read_text()
    assert [name for name in switches.GLOBAL_VARIABLES if f"`{name}`" not in configuration] == []
