"""Charts of the diagnostics that a study has switched on."""

import statistics
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimnorm.report.drawings import LineChart
from trimnorm.study.reporting.figures import Panel, band_through, line_chart
from trimnorm.study.reporting.results import is_number, lines_of
from trimnorm.tasks.metrics import Metric


class View(NamedTuple):
    """One chart of a diagnostic, which holds a table of numbers for each epoch.

    The views "start" and "end" show one epoch's table by layer. The others run over the epochs,
    and show the table's entry `key`, or else its median.
    """

    diagnostic: str
    name: str
    title: str
    key: str | None = None


VIEWS = (
    View("gamma", "median", "γ·σ of the median norm"),
    View("gamma", "end", "γ·σ at the end"),
    View("activations", "median", "input over weights, median layer"),
    View("activations", "end", "input over weights at the end"),
    View("gradients", "start", "gradient norm at initialisation"),
    View("smoothness", "loss", "range of the loss along a step", "loss_range"),
    View("smoothness", "gradient", "change of the gradient along a step", "gradient_change"),
    View("smoothness", "curvature", "that change per distance", "curvature"),
)


def diagnostic_chart(view: View, panel: Panel) -> LineChart | None:
    """Draw one view for the panel's arms; None if none of them has measured it."""
    lines, pick_epoch = [], {"start": min, "end": max}.get(view.name)
    for style, arm in panel.arms:
        points: list[tuple[float, float]] = []
        for trial in arm.finished or arm.trials:
            measured = lines_of(trial, "diagnostics")
            tables = {line["epoch"]: line.get(view.diagnostic, {}) for line in measured}
            if pick_epoch and tables:
                points += enumerate(tables[pick_epoch(tables)].values(), 1)
                continue
            for epoch, table in tables.items():
                values = [table.get(view.key)] if view.key else table.values()
                if numbers := list(filter(is_number, values)):
                    points.append((epoch, statistics.median(numbers)))
        if points := [(x, y) for x, y in points if is_number(y)]:
            lines.append(band_through(arm.label, points, style))
    if not lines:
        return None
    metric = Metric(view.diagnostic, view.title, higher_is_better=False)

    def x_axis(axes: Axes) -> None:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=bool(pick_epoch)))

    name = view.diagnostic, view.name, *panel.name
    axis = "layer, from the input" if pick_epoch else "epoch"
    return line_chart(name, panel.title, lines, metric, axis, x_axis)
