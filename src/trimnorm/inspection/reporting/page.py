"""An inspection's record as one HTML page."""

from pathlib import Path
from typing import get_args

from trimnorm.common.tables import MISSING
from trimnorm.common.words import count
from trimnorm.inspection import words
from trimnorm.inspection.record import (
    REASONS,
    Layer,
    Record,
    Verdict,
    at_threshold,
    has_input,
    largest,
    peaks_of,
    suspects_for,
    tensors_of,
)
from trimnorm.inspection.reporting import charts, tables
from trimnorm.report.page import number, render_page

_COLUMNS = (
    "Layer",
    "Verdict",
    "Largest |z|",
    "Largest over median",
    "Outliers",
    "× Gaussian",
    "Top kurtosis",
    "Deviation, worst change",
    "Flat channels",
)


def render_inspection(record: Record) -> str:
    return render_page(
        Path(__file__).with_name("templates") / "inspection.html",
        title=record["model"],
        record=record,
        words=words,
        count=count,
        charts=charts,
        tables=tables,
        tensors_of=tensors_of,
        suspects=[each for reason in REASONS for each in suspects_for(record, reason)],
        peaks=peaks_of(record),
        filterable=record.get("filterable", True),
        columns=_COLUMNS,
        rows=_layer_rows(record),
    )


def _layer_rows(record: Record) -> list[tuple[Layer, list[str], list[int]]]:
    """Each layer, its figures, and its place when the table is sorted by each column."""
    layers = record["layers"]
    figures = [_figures(layer, record["threshold"]) for layer in layers]
    keys = [
        [-index, get_args(Verdict).index(layer["verdict"]), *(value or 0 for value, _ in own)]
        for index, (layer, own) in enumerate(zip(layers, figures, strict=True))
    ]
    ranks: list[list[int]] = [[] for _ in layers]
    for column in zip(*keys, strict=True):
        for rank, index in enumerate(sorted(range(len(column)), key=lambda i: -column[i])):
            ranks[index].append(rank)
    return list(zip(layers, ([text for _, text in own] for own in figures), ranks, strict=True))


def _figures(layer: Layer, threshold: float) -> list[tuple[float | None, str]]:
    """The numeric columns, each as a key to sort by and as text."""
    if not has_input(layer) or layer["max_z"] is None:
        return [(None, MISSING)] * (len(_COLUMNS) - 2)
    row = at_threshold(layer, threshold)
    expected = row["gaussian_tail_fraction"]
    excess = layer["tail_fraction"] / expected if expected else None
    kurtosis, narrowing = largest(layer["kurtosis"]), 1 - row["worst_std_ratio"]
    flat = len({*layer["dead"], *layer["nearly_constant"]})
    ratio = peak["ratio"] if (peak := layer.get("peak")) else None
    return [
        (layer["max_z"], number(layer["max_z"], ".1f")),
        (ratio, words.figure(ratio)),
        (layer["tail_fraction"], words.percent(layer["tail_fraction"])),
        (excess, number(excess, ".3g")),
        (kurtosis, number(kurtosis, ",.1f")),
        (narrowing, words.change(row["worst_std_ratio"])),
        (flat, f"{flat} of {layer['channels']}"),
    ]
