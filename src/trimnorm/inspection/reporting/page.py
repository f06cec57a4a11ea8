"""An inspection's record as one HTML page."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from trimnorm.inspection.reporting import words
from trimnorm.inspection.reporting.charts import exponents_chart, tails_chart, timeline_chart
from trimnorm.inspection.reporting.words import Record, largest, percent, tensors_of
from trimnorm.report.page import number, render_page

_SEVERITY = ("unknown", "gaussian", "mild", "swayed")
_COLUMNS = (
    "Layer",
    "Verdict",
    "Largest |z|",
    "Outliers",
    "× Gaussian",
    "Top kurtosis",
    "Deviation, worst change",
    "Flat channels",
)


@dataclass(frozen=True)
class _Row:
    layer: Record
    cells: list[str]
    ranks: list[int]  # its place when the table is sorted by each column


def render_inspection(record: Record) -> str:
    return render_page(
        Path(__file__).with_name("templates") / "inspection.html",
        title=record["model"],
        record=record,
        words=words,
        percent=percent,
        power_of_two=lambda scale: round(math.log2(scale)),
        columns=_COLUMNS,
        rows=_layer_rows(record),
        thresholds=_threshold_rows(record["layers"]),
        formats=_format_rows(record["layers"]),
        tails_chart=tails_chart,
        exponents_chart=exponents_chart,
        timeline_chart=timeline_chart,
    )


def _layer_rows(record: Record) -> list[_Row]:
    layers = record["layers"]
    figures = [_figures(layer, record["threshold"]) for layer in layers]
    keys = [
        [-index, _SEVERITY.index(layer["verdict"]), *(value or 0 for value, _ in own)]
        for index, (layer, own) in enumerate(zip(layers, figures, strict=True))
    ]
    ranks: list[list[int]] = [[] for _ in layers]
    for column in zip(*keys, strict=True):
        for rank, index in enumerate(sorted(range(len(column)), key=lambda i: -column[i])):
            ranks[index].append(rank)
    return [
        _Row(layer, [text for _, text in own], places)
        for layer, own, places in zip(layers, figures, ranks, strict=True)
    ]


def _figures(layer: Record, threshold: float) -> list[tuple[float | None, str]]:
    """The numeric columns, each as a key to sort by and as text."""
    if layer["max_z"] is None:
        return [(None, number(None))] * (len(_COLUMNS) - 2)
    row = words.at_threshold(layer, threshold)
    expected = row["gaussian_tail_fraction"]
    excess = layer["tail_fraction"] / expected if expected else None
    kurtosis, narrowing = largest(layer["kurtosis"]), 1 - row["worst_std_ratio"]
    flat = len({*layer["dead"], *layer["nearly_constant"]})
    return [
        (layer["max_z"], number(layer["max_z"], ".1f")),
        (layer["tail_fraction"], percent(layer["tail_fraction"])),
        (excess, number(excess, ".3g")),
        (kurtosis, number(kurtosis, ",.1f")),
        (narrowing, words.change(row["worst_std_ratio"])),
        (flat, f"{flat} of {layer['channels']}"),
    ]


def _threshold_rows(layers: list[Record]) -> list[Record]:
    """What each threshold would do, over the inputs of all layers."""
    layers = [layer for layer in layers if layer.get("values")]
    sizes = [layer["values"] for layer in layers]
    return [
        {
            **rows[0],
            "tail_fraction": statistics.fmean([row["tail_fraction"] for row in rows], sizes),
            "mean_shift": max(row["mean_shift"] for row in rows),
            "std_ratio": statistics.median(row["std_ratio"] for row in rows),
            "worst_std_ratio": min(row["worst_std_ratio"] for row in rows),
        }
        for rows in zip(*(layer["thresholds"] for layer in layers), strict=True)
    ]


def _format_rows(layers: list[Record]) -> list[Record]:
    """Each format at its worst, for activations and for gradients."""
    groups: dict[tuple[str, str], list[Record]] = {}
    for layer in layers:
        for role, tensor in tensors_of(layer).items():
            kind = "gradients" if role.startswith("gradient") else "activations"
            for name, fit in tensor["formats"].items():
                groups.setdefault((kind, name), []).append(fit)

    def lowest(fits: list[Record], key: str) -> float | None:
        return min((fit[key] for fit in fits if fit[key] is not None), default=None)

    return [
        {
            "kind": kind,
            "name": name,
            "tensors": len(fits),
            "overflowing": sum(fit["overflow"] > 0 for fit in fits),
            "underflow": max(fit["underflow"] for fit in fits),
            "snr_db": lowest(fits, "snr_db"),
            "best_snr_db": lowest(fits, "best_snr_db"),
        }
        for (kind, name), fits in groups.items()
    ]
