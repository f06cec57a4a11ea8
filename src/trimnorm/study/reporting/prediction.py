"""For arms that round their activations: what the formats' analysis predicts, beside the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from trimnorm.common.tables import Cell, Table, numeric
from trimnorm.formats.analysis import fit_gaussian
from trimnorm.formats.reporting import SNR, std_axis
from trimnorm.report.charts import Line
from trimnorm.report.drawings import LineChart
from trimnorm.study.arms.norms import norm_of, scaling_of
from trimnorm.study.reporting.figures import band, label_without, line_chart
from trimnorm.study.reporting.results import Arm, Group, Summary, caption, gather

_PREDICTED = "Predicted signal-to-noise ratio (dB)"


@dataclass(frozen=True)
class Rounded:
    """An arm, and the Gaussian that it rounds at the start of training."""

    arm: Arm
    format: str
    mean: float
    std: float

    @property
    def snr(self) -> float:
        return fit_gaussian(self.format, self.mean, self.std).snr

    @property
    def family(self) -> str:
        return label_without(self.arm, "target_std")


def rounded_arms(group: Group) -> list[Rounded]:
    """Return the arms that round a standardised value, so that its distribution is known."""
    found = []
    for arm in group.arms:
        train, norm = arm.first.config.train, arm.first.config.norm
        if train.rounds and norm_of(norm.norm).standardises:
            layer, name = scaling_of(norm), train.activation_format
            gamma = 1.0 if train.round_before_affine else layer.gain
            found.append(Rounded(arm, name, gamma * layer.mean, gamma * layer.std))
    return found


def beside_results(summary: Summary, group: Group) -> Table:
    """Tabulate each rounding arm's predicted signal-to-noise ratio beside its result."""
    metric = summary.deciding
    rows = []
    for alike in gather(rounded_arms(group), lambda rounded: rounded.format):
        best_snr = max(rounded.snr for rounded in alike)
        for rounded in alike:
            best = len(alike) > 1 and rounded.snr >= best_snr - 1
            values = rounded.arm.values(metric).values()
            diverged = len(rounded.arm.with_status("diverged"))
            cells = [rounded.arm.label, rounded.format, f"{rounded.mean:g}", f"{rounded.std:g}"]
            predicted = Cell(SNR.write(rounded.snr), "best" * best)
            measured = Cell(
                metric.write_mean(values), detail=f"{diverged} diverged" * bool(diverged)
            )
            rows.append([*map(Cell, cells), predicted, measured])
    numbers = ["Mean", "σ", "Predicted (dB)", metric.title]
    return Table(group.title, [Cell("Arm"), Cell("Format"), *map(numeric, numbers)], rows)


def paired_charts(summary: Summary, group: Group) -> Iterator[LineChart]:
    """Chart the prediction and the result over σ, for each format that was tried at several."""
    metric = summary.deciding
    measured = [rounded for rounded in rounded_arms(group) if rounded.arm.values(metric)]
    for alike in gather(measured, lambda rounded: (rounded.format, rounded.mean)):
        name, stds = alike[0].format, [rounded.std for rounded in alike]
        span = min(stds), max(stds)
        if span[0] == span[1]:
            continue
        title = caption(name * (name not in group.title), group.title)
        mean, x_axis = alike[0].mean, partial(std_axis, span=span)
        words = name, *(("mean", f"{mean:g}") if mean else ()), *group.name
        grid = list(np.geomspace(*span, 193))
        curve = Line(name, grid, [fit_gaussian(name, mean, std).snr for std in grid], style=1)
        heading = caption(_PREDICTED, title)
        yield LineChart(("predicted", *words), heading, [curve], _PREDICTED, "σ", x_axis)
        lines = []
        for family in gather(alike, lambda rounded: rounded.family):
            points = sorted(family, key=lambda one: one.std)
            values = [list(one.arm.values(metric).values()) for one in points]
            style = group.arms.index(family[0].arm)
            lines.append(band(family[0].family, [one.std for one in points], values, style))
        yield line_chart(("measured", *words), title, lines, metric, "σ", x_axis)
