"""The inspection page's charts."""

import math
from collections.abc import Iterable

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import LogLocator, MaxNLocator

from trimnorm.formats import get_format
from trimnorm.inspection.record import (
    LOSS,
    Histogram,
    Layer,
    SpikeNote,
    Timeline,
    kind_of,
    tensors_of,
)
from trimnorm.inspection.words import layer_name
from trimnorm.report import charts
from trimnorm.report.charts import COLOURS, DASHES, INK, MUTED, Line, chart, to_svg
from trimnorm.report.plot import Axis, Plot

_MOST_TENSORS = 4
_MOST_SERIES = 4
_LINEAR_UP_TO = 8  # |z|; the axis is logarithmic beyond
_Z_TICKS = (0, -4, 4, -8, 8, -16, 16, -32, 32, -64, 64)


def tails_chart(layer: Layer, threshold: float) -> Markup:
    """The density of z, on a log scale, against the Gaussian's."""
    reach, lowest, outlines = max(6.0, min(threshold, 64) + 1), 1e-3, []
    for style, (role, tensor) in enumerate([*tensors_of(layer).items()][:_MOST_TENSORS]):
        counts, edges = _bins(tensor["z_histogram"])
        if counts.size:
            unit = 1 / (counts.sum() * tensor["z_histogram"]["step"])
            outlines.append((counts * unit, edges, style, role))
            reach, lowest = max(reach, *np.abs(edges[[0, -1]])), min(lowest, unit)
    bottom, top = lowest / 3, 5.0
    decades = {tick: f"{tick:g}" for tick in LogLocator(numticks=6).tick_values(bottom, top)}
    across = Axis(-1.1 * reach, 1.1 * reach, _labelled(_Z_TICKS), "z", _shrinking)
    plot = Plot(312, 139, across, Axis(bottom, top, decades, "density", np.log))
    for outline in outlines:
        _outline(plot, *outline)
    z = np.linspace(-7, 7, 57)
    gaussian = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    plot.line(z, gaussian, INK, dashes=DASHES[1], label="Gaussian")
    for side in (-threshold, threshold):
        plot.line([side, side], [bottom, top], MUTED, width=0.8, dashes=DASHES[2])
    return plot.to_svg(f"Histogram of z in {layer_name(layer['name'])}, and a Gaussian")


def exponents_chart(layer: Layer) -> Markup:
    """Where the values lie, above a bar for each format's range."""
    drawn = [*tensors_of(layer).items()][:_MOST_TENSORS]
    rows = {-0.8 - row: get_format(name) for row, name in enumerate(drawn[0][1]["formats"])}
    low, high, height, outlines = -26, 17, max(len(rows), 4) * 0.8, []
    for style, (_, tensor) in enumerate(drawn):
        counts, edges = _bins(tensor["exponent_histogram"])
        if counts.size:
            outlines.append((counts / counts.max() * height, edges, style))
            low, high = min(low, edges[0] - 1), max(high, edges[-1] + 1)
    ticks = MaxNLocator(9, steps=[1, 2, 5, 10]).tick_values(low, high)
    names = {row: each.name for row, each in rows.items()}
    across = Axis(low, high, _labelled(ticks), "log₂ |x|")
    plot = Plot(279, 150, across, Axis(-len(rows) - 0.6, height * 1.05, names, ruled=False))
    for outline in outlines:
        _outline(plot, *outline)
    for row, each in rows.items():
        smallest_normal = each.smallest_subnormal if each.is_integer else each.smallest_normal
        tiniest, normal, top = np.log2([each.smallest_subnormal, smallest_normal, each.largest])
        plot.line([tiniest, normal], [row, row], "#c5cad3", width=5)
        plot.line([normal, top], [row, row], MUTED, width=5)
    return plot.to_svg(f"Exponents in {layer_name(layer['name'])}, and each format's range")


def timeline_chart(timeline: Timeline, spikes: list[SpikeNote], kind: str) -> Markup | None:
    """Maxima by step, for the tensors where spikes began and those that rose most."""
    began = {(spike["layer"], spike["tensor"]) for spike in spikes}
    ranked = []
    for series in timeline["series"]:
        peaks = np.array(series["peak"], np.float64)
        peaks[peaks == 0] = np.nan
        if kind_of(series["tensor"]) == kind and np.isfinite(peaks).any():
            rise = np.nanmax(peaks) / np.nanmedian(peaks)
            label = LOSS if kind == LOSS else f"{layer_name(series['layer'])} {series['tensor']}"
            ranked.append((((series["layer"], series["tensor"]) in began, rise), label, peaks))
    if not ranked:
        return None
    ranked.sort(key=lambda entry: entry[0], reverse=True)
    steps = timeline["steps"]
    with chart(4.8, 2.6) as axes:
        for spike in spikes:
            if spike["step"] >= steps[0]:
                axes.axvline(spike["step"], color=COLOURS[2], linewidth=6, alpha=0.2)
        lines = [
            Line(label, steps, peaks.tolist(), style=style)
            for style, (_, label, peaks) in enumerate(ranked[:_MOST_SERIES])
        ]
        charts.draw_lines(axes, lines, log=True)
        axes.locator_params("x", integer=True)
        axes.set(xlabel="step", ylabel="largest |x|")
        return to_svg(axes, "Loss by step" if kind == LOSS else f"Largest {kind[:-1]} by step")


def _bins(histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
    counts = np.array(histogram["counts"], np.float64)
    return counts, histogram["start"] + histogram["step"] * np.arange(len(counts) + 1)


def _shrinking(z: np.ndarray) -> np.ndarray:
    """Beyond the linear part, each doubling takes a third of that part's length."""
    within = np.clip(z, -_LINEAR_UP_TO, _LINEAR_UP_TO)
    beyond = np.log2(np.maximum(np.abs(z) / _LINEAR_UP_TO, 1))
    return within / _LINEAR_UP_TO + np.sign(z) * beyond / 3


def _labelled(ticks: Iterable[float]) -> dict[float, str]:
    return {tick: f"{tick:g}".replace("-", "−") for tick in ticks}


def _outline(
    plot: Plot, heights: np.ndarray, edges: np.ndarray, style: int, label: str = ""
) -> None:
    """The first tensor is filled, the others are lines, so that they differ without colour."""
    x, y, colour = np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1), COLOURS[style + 1]
    if style == 0:
        plot.area(x, y, colour, label=label)
    else:
        plot.line(x, y, colour, dashes=DASHES[2 * (style - 1) % 3], label=label)
