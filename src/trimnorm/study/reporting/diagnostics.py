"""Charts of the diagnostics that a study has switched on."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimnorm.report.drawings import LineChart
from trimnorm.study.reporting.figures import Panel, band_through, line_chart
from trimnorm.study.reporting.results import is_number, lines_of
from trimnorm.study.schema import Json
from trimnorm.tasks.metrics import Metric

Points = list[tuple[float, float | None]]


@dataclass(frozen=True)
class View:
    """One chart: from a trial's tables of one diagnostic, by epoch, to points."""

    diagnostic: str
    name: str  # tells its file from those of the diagnostic's other views
    title: str
    axis: str
    points: Callable[[dict[float, Json]], Points]


def _median_layer(tables: dict[float, Json]) -> Points:
    numbers = {epoch: list(filter(is_number, table.values())) for epoch, table in tables.items()}
    return [(epoch, statistics.median(values)) for epoch, values in numbers.items() if values]


def _by_depth(pick: Callable[[dict[float, Json]], float]) -> Callable[[dict[float, Json]], Points]:
    return lambda tables: list(enumerate(tables[pick(tables)].values(), 1))


def _entry(key: str) -> Callable[[dict[float, Json]], Points]:
    return lambda tables: [(epoch, table[key]) for epoch, table in tables.items()]


_DEPTH = "layer, from the input"
VIEWS = (
    View("gamma", "median", "γ·σ of the median norm", "epoch", _median_layer),
    View("gamma", "end", "γ·σ at the end", _DEPTH, _by_depth(max)),
    View("activations", "median", "input over weights, median layer", "epoch", _median_layer),
    View("activations", "end", "input over weights at the end", _DEPTH, _by_depth(max)),
    View("gradients", "start", "gradient norm at initialisation", _DEPTH, _by_depth(min)),
    View("smoothness", "loss", "range of the loss along a step", "epoch", _entry("loss_range")),
    View(
        "smoothness",
        "gradient",
        "change of the gradient along a step",
        "epoch",
        _entry("gradient_change"),
    ),
    View("smoothness", "curvature", "that change per distance", "epoch", _entry("curvature")),
)


def diagnostic_chart(view: View, panel: Panel) -> LineChart | None:
    """Draw one view for the panel's arms; None if none of them has measured it."""
    lines = []
    for style, arm in panel.arms:
        points = []
        for trial in arm.finished or arm.trials:
            measured = lines_of(trial, "diagnostics")
            tables = {line["epoch"]: line.get(view.diagnostic, {}) for line in measured}
            if any(tables.values()):
                points += [(x, y) for x, y in view.points(tables) if is_number(y)]
        if points:
            lines.append(band_through(arm.label, points, style))
    if not lines:
        return None
    metric = Metric(view.diagnostic, view.title, higher_is_better=False)

    def x_axis(axes: Axes) -> None:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=view.axis == _DEPTH))

    name = view.diagnostic, view.name, *panel.name
    return line_chart(name, panel.title, lines, metric, view.axis, x_axis)
