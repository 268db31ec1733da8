"""The report as rows of text."""

from collections.abc import Iterator
from typing import Any

from radiance_hooks.bench.job import STOCK

Rows = list[list[str]]
WITHIN_NOISE = "within noise"
_KERNELS = 20


def heading(report: dict[str, Any]) -> str:
    machine = dict(report["machine"])
    card = machine.pop("card")
    return f"{report['model']} on {card}; " + ", ".join(f"{name} {value}" for name, value in machine.items())


def caveats(report: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the figures."""
    notes = [
        f"{library} is missing or switched off, so stock may be slower here than a full install."
        for library in report.get("missing", ())
    ]
    if not report.get("complete", True):
        notes.append("The run had not finished when this was written.")
    return notes


def result(time: dict[str, Any]) -> str:
    if "tokens_per_second" in time:
        return f"{time['tokens_per_second']:.1f} tokens/s"
    return f"{time['median_ms']:.2f} ms"


def tables(report: dict[str, Any], profile: bool) -> Iterator[Rows]:
    """Each with its headings as the first row."""
    arms = report["arms"]
    yield [["Measure", "Arm", "Result", "Against stock", "Spread"], *_figures(arms, report["profiled_batch"])]
    yield [
        ["Arm", "Hooks that fired"],
        *([name, ", ".join(arm["fired"]) or "none"] for name, arm in arms.items()),
    ]
    if report["shares"]:
        yield [["Hook", "Measure", "Saves", "Share of the gain"], *_shares(report["shares"])]
    for name, arm in arms.items() if profile else ():
        further = {f", {measure}": kernels for measure, kernels in arm.get("profiles", {}).items()}
        for measure, kernels in ({"": arm["kernels"]} | further).items():
            rows = [[k["name"][:80], f"{k['launches']:.0f}", f"{k['us']:.0f}"] for k in kernels[:_KERNELS]]
            yield [[f"Kernels of {name}{measure}", "Launches", "µs"], *rows]


def _figures(arms: dict[str, Any], batch: int) -> Iterator[list[str]]:
    for measure in arms[STOCK]["times"]:
        for name, arm in arms.items():
            if not (time := arm["times"].get(measure)):
                continue
            tokens = f", {time['tokens_per_step']:.2f} tokens" if time["tokens_per_step"] != 1 else ""
            ratio = WITHIN_NOISE if time.get("within_noise") else f"{time['speed_up']:.3f}x"
            spread = f"{time['spread']:.1%}" if len(time["rounds_ms"]) > 1 else ""
            yield [measure, name, result(time) + tokens, "" if name == STOCK else ratio, spread]
    counts = ("memory_mib", "peak memory", " MiB"), ("launches_per_step", f"launches, batch {batch}", "")
    for key, label, unit in counts:
        for name, arm in arms.items():
            if arm[key] and arms[STOCK][key]:
                change = "" if name == STOCK else f"{arm[key] / arms[STOCK][key] - 1:+z.1%}"
                yield [label, name, f"{arm[key]:.0f}{unit}", change, ""]
    yield from _scores(arms)


def _scores(arms: dict[str, Any]) -> Iterator[list[str]]:
    shared = {name: arm["shared_prefixes"] for name, arm in arms.items() if arm.get("shared_prefixes")}
    for label, scored in ("log-probability gap", arms), ("log-probability gap, shared prefixes", shared):
        for name, found in scored.items():
            if gap := found["logprob_gap"]:
                yield [label, name, f"mean {gap['mean']:.3f}", f"largest {gap['largest']:.3f}", ""]
    for name, found in shared.items():
        cached = f"{found['cached_tokens']} of {found['prompt_tokens']} tokens"
        yield ["from the prefix cache", name, cached, "", ""]


def _shares(shares: dict[str, Any]) -> Iterator[list[str]]:
    for hook, measures in shares.items():
        for measure, found in measures.items():
            share = "no clear gain" if found["share"] is None else f"{found['share']:z.0%}"
            yield [hook, measure, f"{found['saved_ms']:z.2f} ms", share]
