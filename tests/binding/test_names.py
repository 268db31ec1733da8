"""names.toml and the records, against our source and vLLM's."""

import ast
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
from radiance_hooks.families import FAMILIES
from radiance_hooks.testing.releases import release_path

OF_GROUPS = "binding.group", "binding.is_reviewed", "binding.why_unfit", "compat.why_not_since_036"
HOOKS = config.load({}).hooks


def names_in(tree):
    """The attributes of `names`, and the strings that are handed to the binding."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "names":
            yield node.attr
        elif isinstance(node, ast.Call) and re.fullmatch(
            r"binding\.\w+|is_one|compat.why_not_since_036", ast.unparse(node.func)
        ):
            strings = [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
            yield from binding.group(*strings) if strings and ast.unparse(node.func) in OF_GROUPS else strings


def test_the_names_that_the_source_uses_are_those_declared():
    texts = [file.read_text() for file in (ROOT / "radiance_hooks").rglob("*.py")]
    texts = [text for text in texts if re.search(r"(?m)^ *from radiance_hooks.*\bbinding\b", text)]
    used = {name for text in texts for name in names_in(ast.parse(text))}
    used |= {name for family in FAMILIES for name in binding.group(family.layers)}
    assert used <= set(declared.places())
    assert [
        name for name in declared.places() if name not in used and f'"{name}"' not in "".join(texts)
    ] == []


def test_every_group_names_real_hooks_and_no_name_is_declared_twice():
    groups = declared.groups().values()
    assert {hook for group in groups for hook in group.hooks or ()} <= set(HOOKS)
    assert sum(len(group.names) for group in groups) == len(declared.places())


def test_changed_code_that_costs_only_a_part_has_a_patch_to_leave_out_or_is_asked_about():
    families = "".join(file.read_text() for file in (ROOT / "radiance_hooks/families").glob("*.py"))
    for name, group in declared.groups().items():
        for hook in group.hooks if group.part and group.reviewed else ():
            source = "".join(file.read_text() for file in (ROOT / "radiance_hooks/hooks" / hook).glob("*.py"))
            for sign, helper in (
                ("toolkit.gdn import", "toolkit/gdn.py"),
                ("why_unknown(", "linears/all_reduce.py"),
            ):
                source += (ROOT / "radiance_hooks" / helper).read_text() * (sign in source)
            is_asked = re.search(rf'why_(unfit|not_since_036)\((HOOK|hook), "{name}"\)', source)
            if "family_of(" in source:
                is_asked = is_asked or f'since_036("{name}")' in families
            assert is_asked or group.part in {patch.part for patch in HOOKS[hook].patch}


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
