"""Checks each hook's targets and code against the source."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from radiance_hooks.engine import config, scope, versions
from radiance_hooks.engine.drift import effect, imports, record, review
from radiance_hooks.engine.drift.finding import Finding, Status
from radiance_hooks.engine.drift.release import Release
from radiance_hooks.engine.drift.source import Definition, Source, Unreadable
from radiance_hooks.engine.schema import Config, Hook, Patch

Problem = Callable[[], str | None]


def check_config(loaded: Config) -> Iterator[Finding]:
    yield Finding("ok", "config", loaded.user_file or str(config.BUNDLED))
    for variable in loaded.ignored_variables:
        yield Finding("warning", "config", variable, "no hook reads this variable")
    for name in loaded.require:
        if not loaded.hooks[name].enabled:
            yield Finding(
                "error", "config", name, f"required, but switched off by {loaded.hooks[name].decided_by}"
            )


def check_hooks(loaded: Config, release: Release, with_users_hooks: bool = True) -> Iterator[Finding]:
    if loaded.user_file:
        sys.path.append(str(Path(loaded.user_file).parent))
    source = Source(release)
    changes = list(review.changes(source, record.nearest(release.version)))
    owners: dict[str, str] = {}

    def as_installed(name: str) -> str | None:
        return release.version if name == "vllm" else versions.installed(name)

    supported = loaded.untested_vllm or not versions.is_far(release.version)
    for hook in loaded.hooks.values():
        bundled = scope.is_bundled(hook)
        if not (bundled or with_users_hooks):
            continue
        version_of = scope.versions_for(loaded, hook, as_installed)
        unmet = scope.why_unmet(loaded, hook, as_installed)
        if unmet and bundled and hook.enabled is not True and hook.name not in loaded.require and supported:
            yield Finding("unused", hook.name, "", unmet)  # it supports only some of the supported releases
            continue
        if reason := unmet or (hook.enabled and loaded.lacking(hook)):
            unsupported = unmet and hook.enabled and bundled
            status: Status = "error" if unsupported or hook.name in loaded.require else "warning"
            yield Finding(status, hook.name, "", f"is skipped: {reason}")
        findings = [*_check_hook(hook, source, version_of, {} if reason else owners)]
        findings += imports.check(hook, _code_in_use(hook, version_of), source, loaded.user_file)
        findings += _check_binding(hook, changes, loaded.untested_vllm)
        for finding in findings:
            harmless = finding.status == "error" and (reason or not hook.enabled)
            yield dataclasses.replace(finding, status="warning") if harmless else finding


def _check_binding(hook: Hook, changes: list[review.Change], tries_changed_code: bool) -> Iterator[Finding]:
    for change in changes if scope.follows_releases(hook) else ():
        if change.group.hooks is None or hook.name in change.group.hooks:
            status: Status = "warning" if tries_changed_code and not change.is_missing else "error"
            yield Finding(status, hook.name, change.reference, change.detail, change.group.part)


def _code_in_use(hook: Hook, version_of: versions.VersionOf) -> tuple[str, ...]:
    patches = tuple(patch for patch in hook.patch if not versions.unmet(patch.requires, version_of))
    steps = tuple(step for step in hook.post_load if not versions.unmet(step.requires, version_of))
    return dataclasses.replace(hook, patch=patches, post_load=steps).code


def _check_hook(
    hook: Hook, source: Source, version_of: versions.VersionOf, owners: dict[str, str]
) -> Iterator[Finding]:
    def judge(subject: str, requires: tuple[str, ...], problem: Problem) -> Finding:
        if reason := versions.unmet(requires, version_of):
            return Finding("unused", hook.name, subject, reason)
        try:
            found = problem()
        except Unreadable as error:
            return Finding("warning", hook.name, subject, f"cannot be checked from source: {error}")
        except SyntaxError as error:
            found = f"{error.filename}, line {error.lineno}: {error.msg}"
        return Finding("error" if found else "ok", hook.name, subject, found or "")

    def owned(patch: Patch) -> str | None:
        if patch.verb not in ("replace", "add") or not hook.enabled or hook.when or patch.when:
            return None
        first = owners.setdefault(patch.target, hook.name)
        return None if first == hook.name else f"the hook {first!r} already owns this attribute"

    def of_patch(patch: Patch) -> str | None:
        if patch.verb == "wrap" and patch.target in owners and source.find(patch.target) is None:
            return _missing(source, patch.value)  # an earlier hook adds it
        return _patch_problem(source, patch) or owned(patch)

    for patch in hook.patch:
        finding = judge(patch.target, patch.requires, functools.partial(of_patch, patch))
        # A `when` may exist to rule out just those installations that lack the module.
        if (hook.when or patch.when) and finding.detail.startswith(f"there is no module {patch.module}"):
            finding = dataclasses.replace(finding, status="warning")
        if finding.status == "ok" and (caveat := effect.caveat(source, patch)):
            finding = dataclasses.replace(finding, status="warning", detail=caveat)
        yield dataclasses.replace(finding, part=patch.part)
    for step in hook.post_load:
        finding = judge(step.step, step.requires, functools.partial(_missing, source, step.step, step.layer))
        yield dataclasses.replace(finding, part=step.part)
    for reference in filter(None, (*hook.uses, hook.when)):
        yield judge(reference, (), functools.partial(_missing, source, reference))


def _missing(source: Source, *references: str | None) -> str | None:
    for reference in filter(None, references):
        if source.find(reference) is None:
            return source.why_missing(reference)
    return None


def _patch_problem(source: Source, patch: Patch) -> str | None:
    if problem := _missing(source, patch.value, patch.when):
        return problem
    if patch.verb == "add":
        owner = f"{patch.module}:{patch.attribute.rpartition('.')[0]}"
        if source.find(patch.target) is not None:
            return "it already exists: use 'replace' or 'wrap'"
        return _missing(source, owner.rstrip(":")) or effect.problem(source, patch, None)
    target = source.find(patch.target)
    if target is None:
        return _missing(source, patch.target)
    if problem := effect.problem(source, patch, target):
        return problem
    if patch.kind is not None and not target.is_of_kind(patch.kind):
        return f"expected a {patch.kind}, found a {target.kind}"
    if patch.verb == "wrap" and target.kind == "class":
        return "the target is a class: wrap its __init__, or replace it"
    if patch.verb == "wrap" and (problem := _wrapping_problem(target, source.find(patch.value))):
        return problem
    if patch.signature is not None and not _starts_with(target.parameters, patch.signature):
        return f"expected the parameters ({', '.join(patch.signature)}), found {_shown(target)}"
    replacement = source.find(patch.value) if patch.verb == "replace" else None
    if replacement is not None and not _accepts(replacement, target):
        return f"the target takes {_shown(target)}, but the replacement takes {_shown(replacement)}"
    return None


def _wrapping_problem(target: Definition, wrapper: Definition | None) -> str | None:
    if target.is_constant:
        return "the target is a constant: replace it"
    if wrapper is None or wrapper.is_constant:
        return "the wrapper is not callable"
    taken = wrapper.parameters
    if wrapper.kind != "function" or taken is None or any(name.startswith("*") for name in taken):
        return None
    fits = len(taken) >= 4 and all(list(taken.values())[4:])
    return None if fits else f"a wrapper takes (wrapped, instance, args, kwargs), not {_shown(wrapper)}"


def _starts_with(parameters: dict[str, bool] | None, expected: tuple[str, ...]) -> bool:
    """Further parameters do no harm as long as they are optional."""
    if parameters is None:
        return False
    return tuple(parameters)[: len(expected)] == expected and all(list(parameters.values())[len(expected) :])


def _accepts(replacement: Definition, target: Definition) -> bool:
    """Can every call of the target be made to the replacement?"""
    ours, theirs = replacement.parameters, target.parameters
    if ours is None or theirs is None or any(name.startswith("*") for name in (*ours, *theirs)):
        return True
    bound = target.kind in ("method", "classmethod", "property")  # `self` may go by any name
    return len(ours) >= len(theirs) and _starts_with(dict(list(ours.items())[bound:]), tuple(theirs)[bound:])


def _shown(definition: Definition) -> str:
    return (
        f"a {definition.kind}" if definition.parameters is None else f"({', '.join(definition.parameters)})"
    )
