"""`radiance-hooks experts`: merge routed-expert statistics, and show or export them."""

import csv
import io
import json
import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radiance_hooks import whole_file
from radiance_hooks.cli.output import JsonFlag, expanded, plain, print_table, print_text, stop

if TYPE_CHECKING:
    from radiance_hooks.formats.experts.usage import Merged, Usage


class Measure(StrEnum):
    TOKENS = "tokens"
    WEIGHT = "weight"


def experts(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Folders that expert_stats wrote, or files from them."),
    ],
    share: Annotated[float, typer.Option(help="The share of each layer's load to cover, up to 1.")] = 0.9,
    cold: Annotated[
        float, typer.Option(help="An expert is cold below this fraction of the mean load.")
    ] = 0.1,
    by: Annotated[Measure, typer.Option(help="Measure load in tokens, or in gate weight.")] = Measure.TOKENS,
    model: Annotated[list[str] | None, typer.Option(help="Only this model's files. Repeat to merge.")] = None,
    heatmap: Annotated[Path | None, typer.Option(help="Write the layer-by-expert heat map (PNG).")] = None,
    csv_file: Annotated[Path | None, typer.Option("--csv", help="Write a row per layer and expert.")] = None,
    keep: Annotated[Path | None, typer.Option(help="Write the experts that cover --share (JSON).")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge the statistics of all ranks and runs, and show imbalance and cold experts."""
    from radiance_hooks.formats.experts import usage
    from radiance_hooks.formats.experts.stats_file import StatisticsError

    if not 0 < share <= 1:
        stop(f"--share must be above 0 and at most 1 (0.9 is 90%), not {share:g}")
    if not 0 <= cold <= 1:
        stop(f"--cold must be from 0 to 1, not {cold:g}")
    try:
        merged = usage.load(list(map(expanded, paths)), model or ())
    except StatisticsError as error:
        stop(error)
    except OSError as error:
        stop(f"cannot read {error.filename}: {error.strerror}")
    if not any(layer.counted for layer in merged.layers):
        stop(
            "; ".join(dict.fromkeys(str(layer.note) for layer in merged.layers)) or "the files hold no layers"
        )
    facts = _facts(merged, share, cold, by)
    outputs: list[tuple[Path, str | bytes]] = []
    if heatmap is not None:
        outputs.append((expanded(heatmap), _heatmap(merged, facts)))
    if csv_file is not None:
        outputs.append((expanded(csv_file), _csv(merged.layers)))
    if keep is not None:
        outputs.append((expanded(keep), json.dumps(_keep_list(facts)) + "\n"))
    _save(outputs)
    if as_json:
        print_text(json.dumps(facts))
    else:
        _show(facts)


def _facts(merged: "Merged", share: float, cold: float, by: Measure) -> dict[str, Any]:
    def describe(layer: "Usage") -> dict[str, Any]:
        figures = {
            "tokens": layer.tokens,
            "imbalance": layer.imbalance(by is Measure.WEIGHT),
            "unused": layer.counts.count(0),
            "cold": layer.cold(cold, by is Measure.WEIGHT),
            "covering": layer.covering(share, by is Measure.WEIGHT),
            "counts": layer.counts,
            "weights": layer.weights,
        }
        about = {"name": layer.name, "label": layer.label, "part": layer.part, "experts": len(layer.counts)}
        return about | (figures if layer.counted else dict.fromkeys(figures)) | {"note": layer.note}

    return {
        "models": sorted({record.model for record in merged.records}),
        "runs": len({record.run_id for record in merged.records}),
        "files": len(merged.records),
        "unfinished_files": sum(not record.complete for record in merged.records),
        "tokens": max((layer.tokens for layer in merged.layers if layer.part == "target"), default=0),
        "by": by.value,
        "share": share,
        "cold_below": cold,
        "layers": [describe(layer) for layer in merged.layers],
    }


def _headline(facts: dict[str, Any]) -> str:
    sources = f"{facts['runs']} run(s), {facts['files']} file(s)"
    return f"{', '.join(facts['models'])}: {facts['tokens']:,} tokens, {sources}"


def _show(facts: dict[str, Any]) -> None:
    def row(layer: dict[str, Any]) -> tuple[object, ...]:
        if layer["counts"] is None:
            return layer["label"], "-", layer["experts"], "-", "-", "-", "-"
        cold = layer["cold"]
        listed = f"{len(cold)}: {' '.join(map(str, cold[:8]))}{' ...' * (len(cold) > 8)}" if cold else "none"
        load = f"{layer['imbalance']:.2f}", len(layer["covering"]), layer["unused"], listed
        return layer["label"], f"{layer['tokens']:,}", layer["experts"], *load

    print_text(_headline(facts))
    headings = "Layer", "Tokens", "Experts", "Imbalance", f"Cover {facts['share'] * 100:g}%", "Unused", "Cold"
    print_table(headings, map(row, facts["layers"]))
    print_text(
        f"Imbalance: the busiest expert over the mean, by {facts['by']}. "
        f"Cold: under {facts['cold_below']:g} of the mean."
    )
    for note in dict.fromkeys(layer["note"] for layer in facts["layers"] if layer["note"]):
        labels = ", ".join(layer["label"] for layer in facts["layers"] if layer["note"] == note)
        print_text(f"Layer {labels}: {note}.")
    if facts["unfinished_files"]:
        print_text(f"{facts['unfinished_files']} file(s) come from a server that still runs, or was killed.")


def _heatmap(merged: "Merged", facts: dict[str, Any]) -> bytes:
    try:
        from radiance_hooks.formats.experts import heatmap
    except ImportError as error:
        stop(f"--heatmap needs matplotlib ({error}): pip install matplotlib")
    return heatmap.draw(merged.layers, plain(_headline(facts)), facts["by"] == Measure.WEIGHT)


def _csv(layers: list["Usage"]) -> str:
    """Layers that were not counted have no rows."""
    file = io.StringIO()
    rows = csv.writer(file)
    rows.writerow(("part", "layer", "expert", "tokens", "token_share", "weight_sum", "weight_share"))
    for layer in layers:
        name = plain(layer.name)
        name = "'" + name if name.lstrip().startswith(tuple("=+-@")) else name  # or a spreadsheet runs it
        columns = zip(layer.counts, layer.shares(), layer.weights, layer.shares(by_weight=True), strict=True)
        rows.writerows(
            (layer.part, name, expert, *row) for expert, row in enumerate(columns) if layer.counted
        )
    return file.getvalue()


def _keep_list(facts: dict[str, Any]) -> dict[str, Any]:
    parts: dict[str, dict[str, list[int] | None]] = {"target": {}, "draft": {}}
    for layer in facts["layers"]:
        parts[layer["part"]][layer["name"]] = layer["covering"]
    return {key: facts[key] for key in ("models", "tokens", "by", "share")} | parts


def _save(outputs: list[tuple[Path, str | bytes]]) -> None:
    from radiance_hooks.formats.experts.stats_file import holds_statistics

    if len({os.path.realpath(path) for path, _ in outputs}) < len(outputs):
        stop("--heatmap, --csv and --keep must name different files")
    try:
        for path, _ in outputs:
            if holds_statistics(path):
                stop(f"{path} holds statistics, and would be overwritten")
        whole_file.write_all(dict(outputs))
    except OSError as error:
        stop(f"cannot write {error.filename}: {error.strerror}")
    for path, _ in outputs:
        typer.echo(plain(f"Wrote {path}"), err=True)
