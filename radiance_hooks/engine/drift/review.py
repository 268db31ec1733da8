"""Compares a release with the record of the reviewed one: are the declared names there, and is the code the same?"""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

from radiance_hooks.engine.drift import declared, record
from radiance_hooks.engine.drift.release import Release
from radiance_hooks.engine.drift.source import Source, Unreadable

HAS_CHANGED = "has changed since"


@dataclass(frozen=True)
class Change:
    group: declared.Group
    reference: str
    detail: str
    is_missing: bool  # True if the name is gone, and False if only its code has changed.


def changes(source: Source, reviewed: record.Record) -> Iterator[Change]:
    for group in declared.groups().values():
        for name, places in group.names.items():
            reference = ":".join(places[0])
            try:
                if name not in reviewed.absent and not record.exists(source, name):
                    yield Change(group, reference, source.why_missing(reference), True)
            except (Unreadable, SyntaxError) as error:
                yield Change(group, reference, f"{reference} cannot be read: {error}", False)
        for reference in group.reviewed:
            try:
                if (found := record.hash_of_code(source, reference)) != reviewed.hashes.get(reference):
                    changed = f"{reference} {HAS_CHANGED} vLLM {reviewed.version}"
                    yield Change(group, reference, changed if found else source.why_missing(reference), False)
            except (Unreadable, SyntaxError) as error:
                yield Change(group, reference, f"{reference} cannot be read: {error}", False)


def diffs(old: Release, new: Release) -> dict[str, str]:
    """The diff of each reviewed function whose hash differs."""
    before, after = Source(old), Source(new)
    return {
        reference: "".join(
            difflib.unified_diff(
                before.lines(reference),
                after.lines(reference),
                f"{reference} in {old.version}",
                f"{reference} in {new.version}",
            )
        )
        for reference in declared.reviewed()
        if record.hash_of_code(before, reference) != record.hash_of_code(after, reference)
    }
