"""One change in vLLM may cost many hooks. It is reported once, with all of them."""

from typing import TypedDict

from radiance_hooks.cli.output import print_table, print_text
from radiance_hooks.engine.drift.finding import Finding

_NOT_HOOKS = ("start-up", "vllm", "config")


class Cause(TypedDict):
    status: str
    cause: str
    costs: list[str]  # hooks, each with the part of it if that is all


def of(findings: list[Finding]) -> list[Cause]:
    """Groups the findings by cause, errors first."""
    found: dict[str, Cause] = {}
    for status in "error", "warning":
        for finding in (finding for finding in findings if finding.status == status):
            cause = found.setdefault(finding.cause, Cause(status=status, cause=finding.cause, costs=[]))
            cost = f"{finding.check} for {finding.part}" if finding.part else finding.check
            if finding.check not in _NOT_HOOKS and cost not in cause["costs"]:
                cause["costs"].append(cost)
    return list(found.values())


def show(findings: list[Finding]) -> None:
    causes = of(findings)
    troubled = {finding.check for finding in findings if finding.status in ("error", "warning")}
    fine = [finding for finding in findings if finding.status == "ok"]
    rows = [("ok", finding.check, finding.cause) for finding in fine if finding.check in _NOT_HOOKS]
    if hooks := sorted({finding.check for finding in fine} - troubled - {*_NOT_HOOKS}):
        rows.append(("ok", "hooks", ", ".join(hooks)))
    rows += [
        ("unused", finding.check, finding.detail)
        for finding in findings
        if finding.status == "unused" and not finding.subject
    ]
    print_table(("Status", "Check", "Detail"), rows)
    for cause in causes:
        costs = f" It costs {', '.join(cause['costs'])}." * bool(cause["costs"])
        stop = "." * (not cause["cause"].endswith(("?", ".")))
        print_text(f"{cause['status']}: {cause['cause']}{stop}{costs}")
    errors = sum(cause["status"] == "error" for cause in causes)
    print_text(f"{errors} error{'s' * (errors > 1)}." if errors else "No errors.")
