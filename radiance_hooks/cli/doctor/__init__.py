"""`radiance-hooks doctor`. It reads source, and imports neither vLLM nor any hook's code."""

import dataclasses
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from radiance_hooks.cli.doctor import causes, start_up
from radiance_hooks.cli.output import JsonFlag, expanded, print_json, print_text, stop
from radiance_hooks.engine import config, untested, versions
from radiance_hooks.engine.drift import review, targets
from radiance_hooks.engine.drift.finding import Finding
from radiance_hooks.engine.drift.release import Release, ReleaseError
from radiance_hooks.engine.errors import ConfigError
from radiance_hooks.testing.releases import release_path


def doctor(
    vllm: Annotated[
        Path | None, typer.Option(help="Check against this wheel or folder instead of the installed vLLM.")
    ] = None,
    diff: Annotated[
        bool,
        typer.Option("--diff", help="Show each changed function. It fetches the reviewed release with uv."),
    ] = False,
    reviewed: Annotated[
        Path | None, typer.Option(help="Show those diffs against this wheel or folder, and fetch nothing.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that the hooks would load, that the config is valid, and that every target is as expected."""
    try:
        release = Release.at(expanded(vllm)) if vllm else Release.installed()
    except ReleaseError as error:
        stop(error)
    findings = [start_up.check()]
    if vllm and findings[0].status == "error":  # the question is about another release, not this shell
        findings[0] = dataclasses.replace(findings[0], status="warning")
    if release is None:
        findings.append(Finding("error", "vllm", "", "vLLM is not installed for this Python"))
    else:
        findings.append(Finding("ok", "vllm", release.version, release.location))
    try:
        loaded = config.load()
    except ConfigError as error:
        findings.append(Finding("error", "config", "", str(error)))
    else:
        if release and (caution := untested.caution(loaded, release.version)):
            findings.append(Finding("warning", "vllm", "", caution))
        findings += targets.check_config(loaded)
        findings += targets.check_hooks(loaded, release) if release else []
    healthy = all(finding.status != "error" for finding in findings)
    changed = _diffs(release, reviewed) if release and (diff or reviewed) else {}
    if as_json:
        listed = {"findings": list(map(dataclasses.asdict, findings)), "causes": causes.of(findings)}
        print_json({"ok": healthy, **listed, **({"diffs": changed} if diff or reviewed else {})})
    else:
        causes.show(findings)
        for text in changed.values():
            print_text(f"\n{text.rstrip()}")
        if not changed and any(review.HAS_CHANGED in finding.detail for finding in findings):
            print_text("With --diff, it shows what has changed.")
    raise typer.Exit(0 if healthy else 1)


def _diffs(release: Release, reviewed: Path | None) -> dict[str, str]:
    """Our record holds only hashes, so the reviewed source must come from its wheel."""
    version = versions.reviewed_for(release.version)
    try:
        return review.diffs(Release.at(expanded(reviewed) if reviewed else release_path(version)), release)
    except (ReleaseError, RuntimeError, subprocess.CalledProcessError) as error:
        stop(f"cannot read vLLM {version} to compare with: {error}. Name its wheel or folder with --reviewed")
