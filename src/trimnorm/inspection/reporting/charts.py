"""The inspection page's charts."""

import math

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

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

_MOST_TENSORS = 4
_MOST_SERIES = 4
_LINEAR_UP_TO = 8  # |z|; the axis is logarithmic beyond
_SIZE = 5.6, 2.5


def tails_chart(layer: Layer, threshold: float) -> Markup:
    """The density of z, on a log scale, against the Gaussian's."""
    with chart(*_SIZE) as axes:
        reach, lowest = max(6.0, min(threshold, 64) + 1), 1e-3
        for style, (role, tensor) in enumerate([*tensors_of(layer).items()][:_MOST_TENSORS]):
            counts, edges = _bins(tensor["z_histogram"])
            if counts.size:
                unit = 1 / (counts.sum() * tensor["z_histogram"]["step"])
                _outline(axes, counts * unit, edges, role, style)
                reach, lowest = max(reach, *np.abs(edges[[0, -1]])), min(lowest, unit)
        z = np.linspace(-7, 7, 57)
        gaussian = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        axes.plot(z, gaussian, color=INK, linewidth=1, linestyle=DASHES[1], label="Gaussian")
        for side in (-threshold, threshold):
            axes.axvline(side, color=MUTED, linewidth=0.8, linestyle=DASHES[2])
        axes.set_xscale("symlog", base=2, linthresh=_LINEAR_UP_TO, linscale=1.5)
        ticks = [side * tick for tick in (4, 8, 16, 32, 64) for side in (-1, 1)]
        axes.set_xticks([0, *ticks], [str(tick).replace("-", "−") for tick in (0, *ticks)])
        axes.set(xlim=(-1.1 * reach, 1.1 * reach), ylim=(lowest / 3, 5), xlabel="z")
        charts.log_axis(axes)
        axes.minorticks_off()
        axes.locator_params("y", numticks=6)
        axes.set_ylabel("density")
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, borderaxespad=0)
        return to_svg(axes, f"Histogram of z in {layer_name(layer['name'])}, and a Gaussian")


def exponents_chart(layer: Layer) -> Markup:
    """Where the values lie, above a bar for each format's range."""
    with chart(_SIZE[0] - 0.6, _SIZE[1] + 0.2) as axes:
        low, high = -26, 17
        drawn = [*tensors_of(layer).items()][:_MOST_TENSORS]
        formats = [get_format(name) for name in drawn[0][1]["formats"]]
        height = max(len(formats), 4) * 0.8
        for style, (role, tensor) in enumerate(drawn):
            counts, edges = _bins(tensor["exponent_histogram"])
            if counts.size:
                _outline(axes, counts / counts.max() * height, edges, role, style)
                low, high = min(low, edges[0] - 1), max(high, edges[-1] + 1)
        rows = -0.8 - np.arange(len(formats))
        limits = [(each.smallest_subnormal, each.smallest_normal, each.largest) for each in formats]
        tiniest, normal, top = np.log2(np.reshape(limits, (-1, 3))).T
        axes.hlines(rows, tiniest, normal, color="#c5cad3", linewidth=5)
        axes.hlines(rows, normal, top, color=MUTED, linewidth=5)
        axes.set_yticks(rows, [each.name for each in formats])
        axes.tick_params("y", length=0)
        axes.grid(False, axis="y")
        axes.set(xlim=(low, high), ylim=(-len(formats) - 0.6, height * 1.05), xlabel="log₂ |x|")
        return to_svg(axes, f"Exponents in {layer_name(layer['name'])}, and each format's range")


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


def _outline(axes: Axes, heights: np.ndarray, edges: np.ndarray, role: str, style: int) -> None:
    """The first tensor is filled, the others are lines, so that they differ without colour."""
    look = (
        {"fill": True, "alpha": 0.45} if style == 0 else {"linestyle": DASHES[2 * (style - 1) % 3]}
    )
    # A floor in place of zero, which a log axis cannot draw.
    floor = 1e-30
    axes.stairs(
        heights + floor, edges, baseline=floor, color=COLOURS[style + 1], label=role, **look
    )
