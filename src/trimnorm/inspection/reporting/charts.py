"""The charts of an inspection's page."""

import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import NullLocator

from trimnorm.formats import get_format
from trimnorm.inspection.record import (
    LOSS,
    Histogram,
    Layer,
    Record,
    SpikeNote,
    Timeline,
    kind_of,
    tensors_of,
)
from trimnorm.inspection.words import layer_name
from trimnorm.report import charts
from trimnorm.report.charts import COLOURS, DASHES, INK, MUTED, Line

_MOST_CURVES = 4  # in one chart
_EXPONENT_STEP = 20  # an axis of exponents ends at multiples of this, so that layers can share it


def layer_charts(record: Record) -> dict[str, tuple[Markup, Markup]]:
    """Draw each layer's chart of tails and its chart of exponents, and return them by its name.

    Layers with the same tensors and range of exponents share their axes. That makes their charts
    comparable, and hundreds of them quick to draw.
    """
    groups: dict[tuple[tuple[str, ...], int, int], list[Layer]] = {}
    for layer in record["layers"]:
        tensors, low, high = tensors_of(layer), -2 * _EXPONENT_STEP, _EXPONENT_STEP
        for tensor in tensors.values():
            start = tensor["exponent_histogram"]["start"]
            if counts := tensor["exponent_histogram"]["counts"]:
                mode = start + counts.index(max(counts))  # the axis need not reach the tiniest
                low = min(low, _EXPONENT_STEP * (math.floor(mode / _EXPONENT_STEP + 0.5) - 1))
                high = max(high, _EXPONENT_STEP * math.ceil((start + len(counts)) / _EXPONENT_STEP))
        groups.setdefault((tuple(tensors)[:_MOST_CURVES], low, high), []).append(layer)

    drawn = {}
    for number, ((roles, low, high), layers) in enumerate(groups.items()):
        tails = _tails_charts(layers, roles, record["threshold"], f"tails-{number}")
        exponents = _exponents_charts(layers, roles, low, high, f"exponents-{number}")
        for layer, pair in zip(layers, zip(tails, exponents, strict=True), strict=True):
            drawn[layer["name"]] = pair
    return drawn


def _tails_charts(
    layers: Sequence[Layer], roles: Sequence[str], threshold: float, name: str
) -> list[Markup]:
    """For each layer, draw the density of z on a logarithmic axis, against a Gaussian's."""
    panels, lowest = [], 1e-3
    for layer in layers:
        outlines = []
        for style, role in enumerate(roles):
            histogram = tensors_of(layer)[role]["z_histogram"]
            if total := sum(histogram["counts"]):
                one_value = 1 / (total * histogram["step"])
                lowest = min(lowest, one_value)
                outlines.append(_outline(histogram, one_value, style))
        panels.append((f"Histogram of z in {layer_name(layer['name'])}, and a Gaussian", outlines))

    with charts.chart(5.4, 2.7) as axes:
        axes.figure.subplots_adjust(left=0.15, right=0.98, bottom=0.17, top=0.89)
        axes.set_xscale("symlog", base=2, linthresh=8, linscale=1.5)
        axes.set(xlim=(-70, 70), ylim=(lowest / 3, 5), xlabel="z", ylabel="density")
        charts.log_axis(axes)
        ticks = -64, -32, -16, -8, -4, 0, 4, 8, 16, 32, 64
        axes.set_xticks(ticks, [str(tick).replace("-", "−") for tick in ticks])
        axes.yaxis.set_minor_locator(NullLocator())
        z = np.linspace(-7, 7, 57)
        density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        (gaussian,) = axes.plot(z, density, color=INK, linewidth=1, linestyle=DASHES[1])
        for side in -threshold, threshold:
            axes.axvline(side, color=MUTED, linewidth=0.8, linestyle=DASHES[2])
        empty = Histogram(start=0, step=1, counts=[])
        samples = [_outline(empty, 1, style) for style in range(len(roles))]
        labels = [charts.shorten(role, 44 // len(roles)) for role in roles]
        axes.figure.legend(
            [*samples, gaussian], [*labels, "Gaussian"], loc="upper center", ncols=5, borderpad=0
        )
        return list(charts.small_multiples(axes, name, panels))


def _exponents_charts(
    layers: Sequence[Layer], roles: Sequence[str], low: int, high: int, name: str
) -> list[Markup]:
    """For each layer, draw the histogram of log₂ |x| above a bar for each format's range."""
    formats = [get_format(each) for each in tensors_of(layers[0])[roles[0]]["formats"]]
    height, panels = 0.8 * max(len(formats), 4), []
    for layer in layers:
        histograms = [tensors_of(layer)[role]["exponent_histogram"] for role in roles]
        outlines = [
            _outline(histogram, height / max(histogram["counts"]), style)
            for style, histogram in enumerate(histograms)
            if histogram["counts"]
        ]
        panels.append((f"Exponents in {layer_name(layer['name'])}, and formats' ranges", outlines))

    with charts.chart(5.4, 2.7) as axes:
        axes.figure.subplots_adjust(left=0.25, right=0.97, bottom=0.17, top=0.97)
        axes.set(xlim=(low, high), ylim=(-len(formats) - 0.6, 1.05 * height), xlabel="log₂ |x|")
        rows = -0.8 - np.arange(len(formats))
        axes.set_yticks(rows, [each.name for each in formats])
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="y", visible=False)
        for row, each in zip(rows, formats, strict=True):
            normal = each.smallest_subnormal if each.is_integer else each.smallest_normal
            ends = np.log2([each.smallest_subnormal, normal, each.largest])
            axes.hlines([row, row], ends[:2], ends[1:], colors=["#c5cad3", MUTED], linewidth=5)
        return list(charts.small_multiples(axes, name, panels))


def _outline(histogram: Histogram, unit: float, style: int) -> Artist:
    """Trace a histogram in which one count is `unit` high.

    Style 0 is filled and the others are lines, so that they differ without colour.
    """
    counts = np.array([0, *histogram["counts"], 0])
    steps = np.flatnonzero(np.diff(counts)) if counts.any() else np.array([0])
    x = np.repeat(histogram["start"] + histogram["step"] * steps, 2)
    heights = unit * np.stack([counts[steps], counts[steps + 1]], 1).ravel()
    y, colour = heights.clip(min=1e-30), COLOURS[style + 1]  # a logarithmic axis has no zero
    if style == 0:
        return Polygon(np.stack([x, y], 1), facecolor=colour, alpha=0.45)
    dashes = charts.line_style(2 * (style - 1) % 3)["linestyle"]
    return Line2D(x, y, color=colour, linewidth=1, linestyle=dashes)


def timeline_chart(timeline: Timeline, spikes: Sequence[SpikeNote], kind: str) -> Markup | None:
    """Draw the maxima by step, of the tensors in which spikes began and of those that rose most.

    Args:
        timeline: The steps to draw.
        spikes: Those to mark with a band.
        kind: "activations", "gradients" or "loss".

    Returns:
        The chart, or None if no tensor of that kind has a finite maximum other than zero.
    """
    origins = {(spike["layer"], spike["tensor"]) for spike in spikes}
    ranked = []
    for series in timeline["series"]:
        peaks = np.array(series["peak"], np.float64)
        peaks[peaks == 0] = np.nan
        if kind_of(series["tensor"]) == kind and np.isfinite(peaks).any():
            rise = np.nanmax(peaks) / np.nanmedian(peaks)
            label = LOSS if kind == LOSS else f"{layer_name(series['layer'])} {series['tensor']}"
            ranked.append((((series["layer"], series["tensor"]) in origins, rise), label, peaks))
    if not ranked:
        return None
    ranked.sort(key=lambda entry: entry[0], reverse=True)
    steps = timeline["steps"]
    with charts.chart(4.8, 2.6) as axes:
        for spike in spikes:
            if spike["step"] >= steps[0]:
                axes.axvline(spike["step"], color=COLOURS[2], linewidth=6, alpha=0.2)
        lines = [
            Line(label, steps, peaks.tolist(), style=style)
            for style, (_, label, peaks) in enumerate(ranked[:_MOST_CURVES])
        ]
        charts.draw_lines(axes, lines, log=True)
        axes.locator_params("x", integer=True)
        axes.set(xlabel="step", ylabel="largest |x|")
        title = "Loss by step" if kind == LOSS else f"Largest {kind[:-1]} by step"
        return charts.to_svg(axes, title)
