"""An inspection's record as one HTML page."""

from pathlib import Path
from typing import get_args

from trimnorm.common.tables import MISSING
from trimnorm.common.words import count
from trimnorm.inspection import words
from trimnorm.inspection.record import (
    REASONS,
    Record,
    Verdict,
    at_threshold,
    has_input,
    peaks_of,
    suspects_for,
    tensors_of,
)
from trimnorm.inspection.reporting import charts, tables
from trimnorm.report.page import number, render_page

_COLUMNS = (
    "Layer",
    "Tails",
    "Largest |z|",
    "Largest over median",
    "Outliers",
    "× Gaussian",
    "Top kurtosis",
    "Deviation, worst change",
    "Flat channels",
)


def render_inspection(record: Record) -> str:
    """Return the page: the findings, a sortable table of the layers, and a section for each."""
    cells, sort_keys = [], []
    for index, layer in enumerate(record["layers"]):
        figures: list[tuple[float | None, str]] = [(None, MISSING)] * (len(_COLUMNS) - 2)
        if has_input(layer) and layer["max_z"] is not None:
            effect = at_threshold(layer, record["threshold"])
            expected, narrowing = effect["gaussian_tail_fraction"], effect["worst_std_ratio"]
            excess = layer["tail_fraction"] / expected if expected else None
            flat = len({*layer["dead"], *layer["nearly_constant"]})
            ratio = layer["peak"]["ratio"] if layer["peak"] else None
            figures = [
                (layer["max_z"], number(layer["max_z"], ".1f")),
                (ratio, words.figure(ratio)),
                (layer["tail_fraction"], words.percent(layer["tail_fraction"])),
                (excess, number(excess, ".3g")),
                (layer["top_kurtosis"], number(layer["top_kurtosis"], ",.1f")),
                (1 - (narrowing or 0), words.change(narrowing)),
                (flat, f"{flat} of {layer['channels']}"),
            ]
        cells.append([text for _, text in figures])
        severity = get_args(Verdict).index(layer["verdict"])
        sort_keys.append([-index, severity, *(key or 0 for key, _ in figures)])

    # The page has no scripts, so each row carries its rank by every column.
    ranks: list[list[int]] = [[] for _ in cells]
    for column in zip(*sort_keys, strict=True):
        for rank, index in enumerate(sorted(range(len(column)), key=lambda i: -column[i])):
            ranks[index].append(rank)

    return render_page(
        Path(__file__).with_name("templates") / "inspection.html",
        title=record["model"],
        record=record,
        words=words,
        count=count,
        tables=tables,
        tensors_of=tensors_of,
        timeline_chart=charts.timeline_chart,
        layer_charts=charts.layer_charts(record),
        suspects=[each for reason in REASONS for each in suspects_for(record, reason)],
        peaks=peaks_of(record),
        columns=_COLUMNS,
        rows=list(zip(record["layers"], cells, ranks, strict=True)),
    )
