"""Charts as records, so that one can be drawn for a page (`svg`) or for print (`printed.py`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from trimnorm.report import charts


@dataclass(frozen=True)
class LineChart:
    """Curves over a common x axis."""

    name: tuple[str, ...]  # the words of its file's name
    title: str
    lines: Sequence[charts.Line]
    y_title: str
    x_title: str
    x_axis: Callable[[Axes], None]  # sets the scale, the limits and the ticks
    log: bool = False

    @property
    def description(self) -> str:
        """What a screen reader says of the chart."""
        return f"{self.title}, by {self.x_title}"

    @property
    def svg(self) -> Markup:
        """The chart as an element of a page."""
        with charts.chart(5.2, 3.2) as axes:
            self.x_axis(axes)
            axes.set_xlabel(self.x_title)
            charts.draw_lines(axes, self.lines, log=self.log)
            axes.set_ylabel("logarithmic scale" * self.log)
            return charts.to_svg(axes, self.description)


@dataclass(frozen=True)
class Interval:
    """A mean with its confidence interval, if it has one, and the samples behind it."""

    label: str
    mean: float
    ends: tuple[float, float] | None
    samples: Sequence[float]
    style: int


@dataclass(frozen=True)
class IntervalChart:
    """A row for each interval, beside a rule at zero."""

    name: tuple[str, ...]
    title: str
    description: str
    rows: Sequence[Interval]
    x_title: str

    def draw(self, axes: Axes, labels: Sequence[str], size: float = 1.0) -> float:
        """Draw the rows, with marks scaled by `size`; return their height in lines of text."""
        heights = np.array([label.count("\n") + 1.7 for label in labels])
        centres = heights.cumsum() - heights / 2
        axes.axvline(0, color=charts.INK, linewidth=size)
        for place, row in zip(centres, self.rows, strict=True):
            colour = charts.line_style(row.style)["color"]
            places = [place] * len(row.samples)
            axes.plot(row.samples, places, "|", color=colour, markersize=11 * size, alpha=0.55)
            if row.ends:
                axes.plot(row.ends, [place, place], color=colour, linewidth=2 * size)
            axes.plot(row.mean, place, "o", color=colour, markersize=6 * size)
        axes.set_yticks(centres, labels)
        axes.set_ylim(heights.sum() + 0.2, -0.2)
        axes.grid(axis="y", visible=False)
        return float(heights.sum())

    @property
    def svg(self) -> Markup:
        """The chart as an element of a page."""
        with charts.chart(5.2, 0.45 + 0.3 * len(self.rows)) as axes:
            self.draw(axes, [charts.shorten(row.label) for row in self.rows])
            axes.set_xlabel(self.x_title)
            return charts.to_svg(axes, self.description)


Chart = LineChart | IntervalChart
