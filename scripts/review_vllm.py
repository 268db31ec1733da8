"""Takes on a vLLM release: `python scripts/review_vllm.py VERSION` prints what to read, and writes its record.

Without a version it writes every record again, as is needed when names.toml or the hooks' targets have changed.
See docs/vllm-releases.md.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))  # this checkout, whichever is installed

from radiance_hooks import whole_file
from radiance_hooks.engine import config, scope, versions
from radiance_hooks.engine.drift import record, review
from radiance_hooks.engine.drift.release import Release
from radiance_hooks.engine.drift.source import Source
from radiance_hooks.testing.releases import release_path


def record_of(release: Release) -> record.Record:
    return record.take(release, Source(release), filter(scope.is_bundled, config.load({}).hooks.values()))


def print_changes(release: Release, new: record.Record) -> None:
    old = record.nearest(release.version)
    print(*review.diffs(Release.at(release_path(old.version)), release).values(), sep="\n")
    for name in sorted(set(new.absent) - set(old.absent)):
        print(f"The name {name} is gone. Add its new place to names.toml, and run this again.")
    for kind, fields in new.fields.items():
        if added := [name for name in fields.split() if name not in old.fields.get(kind, "").split()]:
            print(f"New in {kind}: {', '.join(added)}")


def main(given: list[str]) -> None:
    for version in given or versions.SUPPORTED:
        release = Release.at(release_path(version))
        new = record_of(release)
        if version not in versions.SUPPORTED:
            print_changes(release, new)
        whole_file.write(new.path, new.text())
        print(f"Wrote {new.path}")


if __name__ == "__main__":
    main(sys.argv[1:])
