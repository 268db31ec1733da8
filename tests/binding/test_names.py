"""names.toml and the records, against our source and vLLM's."""

import re
import runpy

import pytest
from toy_project import ROOT

from radiance_hooks import binding
from radiance_hooks.engine import config
from radiance_hooks.engine.drift import declared, record
from radiance_hooks.engine.drift.release import Release
from radiance_hooks.engine.drift.source import Source
from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.testing.releases import release_path

HOOKS = config.load({}).hooks


def test_the_names_that_the_source_uses_are_those_declared():
    files = (ROOT / "radiance_hooks").rglob("*.py")
    source = "".join(text for file in files if "binding" in (text := file.read_text()))
    attributes = set(re.findall(r"(?<![\w.])names\.(?!toml|py)(\w+)", source))
    calls = re.findall(r"(?:binding\.(?:is_a|is_exactly|find|imported)|is_one)\(([^)]*)\)", source)
    strings = {name for call in calls for name in re.findall(r'(?<!group\()"([A-Za-z]\w*)"(?=,|\s*$)', call)}
    grouped = {
        name for key in re.findall(r'binding\.group\("(\w+)"\)', source) for name in binding.group(key)
    }
    assert attributes | strings <= set(declared.places())
    assert [
        name for name in declared.places() if name not in attributes | grouped and f'"{name}"' not in source
    ] == []


def test_every_group_names_real_hooks_and_no_name_is_declared_twice():
    groups = declared.groups().values()
    assert {hook for group in groups for hook in group.hooks or ()} <= set(HOOKS)
    assert sum(len(group.names) for group in groups) == len(declared.places())


def test_changed_code_that_costs_only_a_part_has_a_patch_to_leave_out():
    for group in declared.groups().values():
        for hook in group.hooks if group.part and group.reviewed else ():
            assert group.part in {patch.part for patch in HOOKS[hook].patch}


@pytest.mark.parametrize("version", SUPPORTED)
def test_each_record_is_up_to_date(monkeypatch, version):
    monkeypatch.syspath_prepend(ROOT)  # so that the script's change to sys.path is undone
    record_of = runpy.run_path(str(ROOT / "scripts" / "review_vllm.py"))["record_of"]
    taken = record_of(Release.at(release_path(version)))
    assert taken == record.nearest(version), "run: python scripts/review_vllm.py"


def test_the_newest_release_has_every_name_and_defines_each_reviewed_function_where_it_is_named():
    """Otherwise the hash of the files would miss a change."""
    source = Source(Release.at(release_path(SUPPORTED[-1])))
    assert record.nearest(SUPPORTED[-1]).absent == []
    assert [ref for ref in declared.reviewed() if source.find(ref).module != ref.partition(":")[0]] == []


def test_a_missing_name_raises_only_for_whoever_asks(monkeypatch):
    from radiance_hooks.binding import names

    places = {"Gone": [("json", "Gone")], "Moved": [("no_such_module", "loads"), ("json", "loads")]}
    monkeypatch.setattr(declared, "places", lambda: places)
    assert names.Moved("[1]") == [1]
    assert binding.find("Gone") is None and not binding.is_a(object(), "Gone")
    with pytest.raises(binding.MissingName, match="this vLLM has no json:Gone"):
        _ = names.Gone
