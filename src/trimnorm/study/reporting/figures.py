"""The charts: curves over training, metrics against a varied value, and paired differences."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimnorm.report import charts
from trimnorm.report.charts import Line
from trimnorm.report.page import Figure
from trimnorm.study.reporting import results
from trimnorm.study.reporting.results import Arm, Group, Summary
from trimnorm.study.schema import write_settings, write_value
from trimnorm.study.store.records import Json, TrialRecord
from trimnorm.tasks.metrics import TRAIN_LOSS, Metric

_LINES = 10  # in one chart, the control included
_LOSS_POINTS = 35  # in a curve of the training loss; more would show only the batches' noise


@dataclass(frozen=True)
class Panel:
    """The arms of one chart, each with the index of its line's style."""

    title: str
    arms: list[tuple[int, Arm]]


@dataclass(frozen=True)
class Series:
    """The arms that differ only in one varied value."""

    label: str
    style: int
    arms: list[Arm]  # one for each value


@dataclass(frozen=True)
class Variation:
    """One list of the study file, with everything else held fixed."""

    key: str
    title: str
    values: list[Any]
    series: list[Series]


def panels(group: Group) -> Iterator[Panel]:
    """Split a crowd of arms over several charts, each with the control, keeping lists together."""
    parts: list[list[tuple[int, Arm]]] = [[]]
    for family in results.gather(enumerate(group.others, 1), lambda item: item[1].first.arm):
        size = math.ceil(len(family) / math.ceil(len(family) / (_LINES - 1)))
        for start in range(0, len(family), size):
            piece = family[start : start + size]
            if len(parts[-1]) + len(piece) >= _LINES:
                parts.append([])
            parts[-1] += piece
    for number, part in enumerate(parts, 1):
        title = results.caption(group.title, f"part {number} of {len(parts)}" * (len(parts) > 1))
        yield Panel(title, [(0, group.control), *part])


def curves(summary: Summary, panel: Panel, metric: Metric) -> Figure | None:
    clock = "step" if summary.task.by_step else "epoch"
    lines, ceiling = [], 0.0
    for style, arm in panel.arms:
        trials = arm.finished or arm.trials
        points = [point for trial in trials for point in _points(trial, metric, clock)]
        if points:
            lines.append(band_through(_label(arm), points, style))
            if arm.finished:
                ceiling = max(ceiling, *(value for _, value in points))
    if not lines:
        return None
    with charts.chart(5.2, 3.2) as axes:
        axes.set_xlabel(clock)
        end = max(line.x[-1] for line in lines)
        axes.set_xlim(0, 1.03 * end)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=end > 2))
        axes.xaxis.set_major_formatter("{x:,g}")
        if ceiling > 0 and not metric.percent:
            lines = [_cut_off(line, 100 * ceiling) for line in lines]
        return finish(axes, lines, metric, panel.title)


def variations(summary: Summary) -> Iterator[Variation]:
    for group in summary.groups:
        for key in dict.fromkeys(key for arm in group.arms for key in arm.first.varied):
            yield from _arm_variations(group, key)
    for key in summary.groups[0].condition:
        yield from _condition_variations(summary.groups, key)


def against_value(variation: Variation, metric: Metric) -> Figure | None:
    numeric = all(results.is_number(value) for value in variation.values)
    places = variation.values if numeric else list(range(len(variation.values)))
    order = sorted(range(len(places)), key=places.__getitem__)
    lines = []
    for series in variation.series:
        values = [list(series.arms[index].values(metric).values()) for index in order]
        if any(values):
            lines.append(band(series.label, sorted(places), values, series.style))
    if not lines:
        return None
    with charts.chart(5.2, 3.2) as axes:
        if numeric and min(places) > 0 and max(places) >= 8 * min(places):
            charts.log_axis(axes, "x")
            axes.tick_params(axis="x", which="minor", bottom=False)
        ticks = order[:: math.ceil(len(order) / 10)]
        names = [charts.shorten(write_value(variation.values[index])) for index in ticks]
        slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if len("".join(names)) > 30 else {}
        axes.set_xticks([places[index] for index in ticks], names, **slant)
        axes.set_xlabel(variation.key)
        return finish(axes, lines, metric, variation.title)


def intervals(summary: Summary, group: Group) -> Figure | None:
    """Each arm's difference from the control: its seeds, their mean, and the interval."""
    metric, control = summary.deciding, group.control.values(summary.deciding)
    arms = [arm for arm in group.others if group.difference(arm, metric)]
    if not arms or len(summary.seeds) == 1:
        return None
    with charts.chart(5.2, 0.45 + 0.3 * len(arms)) as axes:
        axes.axvline(0, color=charts.INK, linewidth=1)
        for row, arm in enumerate(arms):
            difference, values = group.difference(arm, metric), arm.values(metric)
            assert difference is not None
            colour = charts.line_style(group.arms.index(arm))["color"]
            seeds = [values[seed] - control[seed] for seed in values if seed in control]
            axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=11, alpha=0.55)
            if difference.interval:
                axes.plot(difference.interval, [row, row], color=colour, linewidth=2)
            axes.plot(difference.mean, row, "o", color=colour, markersize=6)
        axes.set_yticks(range(len(arms)), [charts.shorten(arm.label) for arm in arms])
        axes.set_ylim(len(arms) - 0.4, -0.6)
        axes.grid(axis="y", visible=False)
        better = "right" if metric.higher_is_better else "left"
        axes.set_xlabel(f"{metric.name} minus the control's ({better} is better)")
        description = f"Differences in {metric.name} from {group.control.label}"
        return Figure(group.title, charts.to_svg(axes, description))


def _arm_variations(group: Group, key: str) -> Iterator[Variation]:
    varied = [arm for arm in group.arms if key in arm.first.varied]
    rows = results.gather(varied, lambda arm: (arm.first.arm, _without(arm.first.varied, key)))
    for alike in results.gather(rows, lambda row: [arm.first.varied[key] for arm in row]):
        values = [arm.first.varied[key] for arm in alike[0]]
        series = [
            Series(label_without(row[0], key), group.arms.index(row[0]), row) for row in alike
        ]
        if key not in group.control.first.varied:
            series.insert(0, Series(group.control.label, 0, [group.control] * len(values)))
        yield from _split(Variation(key, group.title, values, series))


def _condition_variations(groups: Sequence[Group], key: str) -> Iterator[Variation]:
    for row in results.gather(groups, lambda group: _without(group.condition, key)):
        by_arm = zip(*(group.arms for group in row), strict=True)
        series = [Series(arms[0].label, style, list(arms)) for style, arms in enumerate(by_arm)]
        title = write_settings(_without(row[0].condition, key))
        yield from _split(Variation(key, title, [group.condition[key] for group in row], series))


def _split(variation: Variation) -> Iterator[Variation]:
    if len(variation.values) < 2:
        return
    first, *rest = variation.series
    for start in range(0, max(1, len(rest)), _LINES - 1):
        yield replace(variation, series=[first, *rest[start : start + _LINES - 1]])


def _points(trial: TrialRecord, metric: Metric, clock: str) -> list[tuple[float, float]]:
    if metric is not TRAIN_LOSS:
        lines = results.lines_of(trial, "eval")
        return [
            (line[clock], line[metric.key])
            for line in lines
            if results.is_number(line.get(metric.key))
        ]
    lines = results.lines_of(trial, "train")
    # Sized by the whole run, so that seeds that have got unequally far share their blocks.
    expected = (trial.total_steps or 0) // max(1, lines[0]["step"]) if lines else 0
    size = max(1, math.ceil(expected / _LOSS_POINTS))
    points = []
    for start in range(0, len(lines), size):
        block = [line for line in lines[start : start + size] if results.is_number(line["loss"])]
        if block:
            points.append((block[-1][clock], statistics.fmean(line["loss"] for line in block)))
    return points


def band(label: str, x: Sequence[float], seeds: Sequence[list[float]], style: int) -> Line:
    filled = [values or [math.nan] for values in seeds]
    means = [statistics.fmean(values) for values in filled]
    return Line(label, x, means, list(map(min, filled)), list(map(max, filled)), style)


def band_through(label: str, points: list[tuple[float, float]], style: int) -> Line:
    """From every seed's points."""
    seeds: dict[float, list[float]] = {}
    for x, y in sorted(points, key=lambda point: point[0]):
        seeds.setdefault(x, []).append(y)
    return band(label, list(seeds), list(seeds.values()), style)


def _cut_off(line: Line, ceiling: float) -> Line:
    """End a diverging curve before it flattens all the others."""
    assert line.low is not None
    assert line.high is not None
    end = next((index for index, high in enumerate(line.high) if high > ceiling), len(line.x))
    return replace(line, x=line.x[:end], y=line.y[:end], low=line.low[:end], high=line.high[:end])


def finish(axes: Axes, lines: list[Line], metric: Metric, title: str) -> Figure:
    ends = [
        y for line in lines for y in (*(line.low or ()), *(line.high or ())) if results.is_number(y)
    ]
    log = not metric.percent and min(ends) > 0 and max(ends) > 10 * min(ends)
    charts.draw_lines(axes, lines, log=log)
    axes.set_ylabel("logarithmic scale" * log)
    title = results.caption(metric.title, title)
    return Figure(title, charts.to_svg(axes, f"{title}, by {axes.get_xlabel()}"))


def _label(arm: Arm) -> str:
    diverged = len(arm.having("diverged"))
    if arm.finished:
        return f"{arm.label} ({diverged} diverged)" if diverged else arm.label
    return f"{arm.label} ({'diverged' if diverged else 'unfinished'})"


def label_without(arm: Arm, key: str) -> str:
    """What the points of one line share, when it is drawn over that key."""
    return f"{arm.first.arm} {write_settings(_without(arm.first.varied, key))}".strip()


def _without(settings: Json, key: str) -> Json:
    return {name: value for name, value in settings.items() if name != key}
