"""The report as rows of text."""

from collections.abc import Iterator
from typing import Any

from radiance_hooks.bench import traces
from radiance_hooks.bench.job import STOCK, THROUGHPUT, TUNED

Rows = list[list[str]]
WITHIN_NOISE = "within noise"
_KERNELS = 20


def heading(report: dict[str, Any]) -> str:
    machine = dict(report["machine"])
    card = machine.pop("card")
    return f"{report['model']} on {card}; " + ", ".join(f"{name} {value}" for name, value in machine.items())


def method(report: dict[str, Any]) -> list[str]:
    """What was measured, and against what."""
    subjects = {
        "decode": f"Decode steps behind {report['context']} tokens sample",
        "load": "The load goes over HTTP and samples" if report["http"] else "The load samples",
    }
    notes = [
        f"{subjects[kind]} with {_described(name, settings)}."
        for kind, samplings in report["sampling"].items()
        for name, settings in samplings.items()
    ]
    if report.get("skewed"):
        notes.append("Routing is skewed.")
    if tokens := report["settings"].get("fixed_acceptance"):
        notes.append(f"Drafts are accepted at a fixed {tokens:g} tokens a step.")
    if trace := report.get("trace"):
        notes.append(
            f"The target is held to {trace['answers']} answers of the trace {trace['name']}, which reaches"
            f" {trace['longest']} tokens. Hits of a lookup are real. Those of a model drafter are modelled, alike in"
            f" all arms: {traces.ACCURACY:.0%} of its drafts, and {traces.ON_A_COPY:.1%} on a copy that it can see."
        )
    tuned = report["tuned_stock"]
    if TUNED in report["arms"]:
        notes.append(f"Tuned stock has {' '.join(tuned['flags'])}")
    elif not tuned["asked"]:
        notes.append("Stock has its default flags.")
    elif not tuned["flags"]:
        notes.append("Stock has its default flags, because no faster one applies.")
    return notes


def _described(name: str, settings: dict[str, float]) -> str:
    return (
        name if "=" in name else f"{name}: " + ", ".join(f"{key}={value}" for key, value in settings.items())
    )


def stock_of(arms: dict[str, Any]) -> dict[str, Any]:
    return arms.get(STOCK) or arms[TUNED]


def caveats(report: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the figures."""
    notes = [
        f"{library} is missing or switched off, so stock may be slower here than a full install."
        for library in report.get("missing", ())
    ]
    if report.get("rank_of"):
        notes.append(
            f"Every figure is of one rank of {report['rank_of']}, with the collectives left out in all arms."
        )
    if (tuned := report["tuned_stock"])["failed"]:
        notes.append(f"Stock failed with {' '.join(tuned['flags'])}, so the baseline is default stock.")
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
    rows = list(_figures(arms, report["profiled_batch"]))
    if report.get("rank_of"):
        rows = [[f"{measure}, one rank", *rest] for measure, *rest in rows]
    if STOCK in arms and TUNED in arms:
        yield [
            ["Measure", "Arm", "Result", "Against the faster stock", "Against default stock", "Spread"],
            *rows,
        ]
    else:
        yield [["Measure", "Arm", "Result", "Against stock", "Spread"], *(row[:4] + row[5:] for row in rows)]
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
    """The rows of figures, with ratios to the baseline and to default stock. Only times have both."""
    stock = stock_of(arms)
    for measure in stock["times"]:
        for name, arm in arms.items():
            if not (time := arm["times"].get(measure)):
                continue
            text = result(time)
            if "tokens_per_second" in time and not measure.startswith(THROUGHPUT):
                text += f", {time['tokens_per_step']:.2f} in {time['median_ms']:.2f} ms"
            ratios = _ratio(time, name == time["baseline"]), _ratio(time["against_default"], name == STOCK)
            spread = f"{time['spread']:.1%}" if len(time["rounds_ms"]) > 1 else ""
            yield [measure, name, text, *ratios, spread]
    for *cells, change in (*_counts(arms, batch), *_scores(arms)):
        yield [*cells, "" if STOCK in arms and TUNED in arms else change, change, ""]


def _ratio(against: dict[str, Any] | None, is_itself: bool) -> str:
    if is_itself or not against:
        return ""
    return WITHIN_NOISE if against["within_noise"] else f"{against['speed_up']:.3f}x"


def _counts(arms: dict[str, Any], batch: int) -> Iterator[list[str]]:
    stock = stock_of(arms)
    counts = ("memory_mib", "peak memory", " MiB"), ("launches_per_step", f"launches, batch {batch}", "")
    for key, label, unit in counts:
        for name, arm in arms.items():
            if arm[key] and stock[key]:
                change = "" if arm is stock else f"{arm[key] / stock[key] - 1:+z.1%}"
                yield [label, name, f"{arm[key]:.0f}{unit}", change]
    for name, arm in arms.items():
        if arm["ready_seconds"]:
            yield ["ready after", name, " and ".join(f"{each:.0f} s" for each in arm["ready_seconds"]), ""]


def _scores(arms: dict[str, Any]) -> Iterator[list[str]]:
    shared = {name: arm["shared_prefixes"] for name, arm in arms.items() if arm.get("shared_prefixes")}
    for label, scored in ("log-probability gap", arms), ("log-probability gap, shared prefixes", shared):
        for name, found in scored.items():
            if gap := found["logprob_gap"]:
                yield [label, name, f"mean {gap['mean']:.3f}", f"largest {gap['largest']:.3f}"]
    for name, found in shared.items():
        cached = f"{found['cached_tokens']} of {found['prompt_tokens']} tokens"
        yield ["from the prefix cache", name, cached, ""]


def _shares(shares: dict[str, Any]) -> Iterator[list[str]]:
    for hook, measures in shares.items():
        for measure, found in measures.items():
            share = "no clear gain" if found["share"] is None else f"{found['share']:z.0%}"
            yield [hook, measure, f"{found['saved_ms']:z.2f} ms", share]
