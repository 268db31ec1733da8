"""`radiance-hooks doctor`. It reads source, and imports neither vLLM nor any hook's code."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from radiance_hooks.cli.doctor import start_up
from radiance_hooks.cli.output import JsonFlag, expanded, print_json, print_table, print_text, stop
from radiance_hooks.engine import config, untested
from radiance_hooks.engine.drift import targets
from radiance_hooks.engine.drift.finding import Finding
from radiance_hooks.engine.drift.release import Release, ReleaseError
from radiance_hooks.engine.errors import ConfigError


def doctor(
    vllm: Annotated[
        Path | None, typer.Option(help="Check against this wheel or folder instead of the installed vLLM.")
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
    if as_json:
        print_json({"ok": healthy, "findings": [dataclasses.asdict(finding) for finding in findings]})
    else:
        _print(findings)
    raise typer.Exit(0 if healthy else 1)


def _print(findings: list[Finding]) -> None:
    """Targets that are in order get one row for each hook."""
    rows = []
    for check in dict.fromkeys(finding.check for finding in findings):
        mine = [finding for finding in findings if finding.check == check]
        quiet = [finding for finding in mine if finding.status in ("ok", "unused") and len(mine) > 1]
        if quiet:
            found = sum(finding.status == "ok" for finding in quiet)
            unused = f"; {len(quiet) - found} for other releases" * (found < len(quiet))
            rows.append(("ok", check, f"{found} in order{unused}"))
        rows += [
            (f.status, check, "\n".join(filter(None, (f.subject, f.detail)))) for f in mine if f not in quiet
        ]
    print_table(("Status", "Check", "Detail"), rows)
    errors = sum(finding.status == "error" for finding in findings)
    print_text(f"{errors} error{'s' * (errors > 1)}." if errors else "No errors.")
