"""The charts: curves over training, metrics against a varied value, and paired differences."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from trimnorm.report import charts
from trimnorm.report.charts import Line
from trimnorm.report.drawings import Interval, IntervalChart, LineChart
from trimnorm.study.reporting import results
from trimnorm.study.reporting.results import Arm, Group, Item, Name, Summary
from trimnorm.study.schema import Json, write_settings, write_value
from trimnorm.study.store.records import TrialRecord
from trimnorm.tasks.metrics import TRAIN_LOSS, Metric

Setting = bool | int | float | str | list | dict  # a value in a study file

_LINES = 10  # in one chart, the baseline included
_ROWS = 20  # in one chart of differences
_LOSS_POINTS = 35  # in a curve of the training loss; more would show only the batches' noise


@dataclass(frozen=True)
class Panel:
    """The arms of one chart, each with the index of its line's style."""

    title: str
    name: Name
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
    name: Name
    values: list[Setting]
    series: list[Series]


def panels(group: Group) -> Iterator[Panel]:
    """Split a crowd of arms over several charts, each with the baseline, keeping lists together."""
    parts: list[list[tuple[int, Arm]]] = [[]]
    others = [(style, arm) for style, arm in enumerate(group.arms) if arm is not group.baseline]
    for family in results.gather(others, lambda item: item[1].first.arm):
        for piece in _pieces(family, _LINES - 1):
            if len(parts[-1]) + len(piece) >= _LINES:
                parts.append([])
            parts[-1] += piece
    baseline = group.arms.index(group.baseline), group.baseline
    for title, name, part in _numbered(group.title, group.name, parts):
        yield Panel(title, name, [baseline, *part])


def curves(summary: Summary, panel: Panel, metric: Metric) -> LineChart | None:
    """Chart a metric over training; None if no arm has measured it yet."""
    clock = "step" if summary.task.by_step else "epoch"
    lines, ceiling = [], 0.0
    for style, arm in panel.arms:
        trials = arm.finished or arm.trials
        points = [point for trial in trials for point in _points(trial, metric, clock)]
        if points:
            diverged = len(arm.with_status("diverged"))
            if arm.finished:
                label = f"{arm.label} ({diverged} diverged)" if diverged else arm.label
                ceiling = max(ceiling, *(value for _, value in points))
            else:
                label = f"{arm.label} ({'diverged' if diverged else 'unfinished'})"
            lines.append(band_through(label, points, style))
    if not lines:
        return None
    end = max(line.x[-1] for line in lines)

    def x_axis(axes: Axes) -> None:
        axes.set_xlim(0, 1.03 * end)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=end > 2))
        axes.xaxis.set_major_formatter("{x:,g}")

    # A diverging curve ends before it flattens all the others.
    for at, line in enumerate(lines if ceiling > 0 and not metric.percent else ()):
        low, high = line.low or (), line.high or ()
        n = next((index for index, y in enumerate(high) if y > 100 * ceiling), len(high))
        lines[at] = replace(line, x=line.x[:n], y=line.y[:n], low=low[:n], high=high[:n])
    name = "curves", metric.key, *panel.name
    return line_chart(name, panel.title, lines, metric, clock, x_axis)


def variations(summary: Summary) -> Iterator[Variation]:
    """Yield each list of the study, once for every value of the other lists: the arms' first."""
    for group in summary.groups:
        for key in dict.fromkeys(key for arm in group.arms for key in arm.first.varied):
            yield from _arm_variations(group, key)
    for key in summary.groups[0].condition:
        yield from _condition_variations(summary.groups, key)


def against_value(variation: Variation, metric: Metric) -> LineChart | None:
    """Chart a final metric against the values of one list; None if no arm has a result."""
    numbers = [value for value in variation.values if results.is_number(value)]
    numeric = len(numbers) == len(variation.values)
    places: Sequence[float] = numbers if numeric else range(len(variation.values))
    order = sorted(range(len(places)), key=places.__getitem__)
    lines = []
    for series in variation.series:
        values = [list(series.arms[index].values(metric).values()) for index in order]
        if any(values):
            lines.append(band(series.label, sorted(places), values, series.style))
    if not lines:
        return None

    def x_axis(axes: Axes) -> None:
        if numeric and min(places) > 0 and max(places) >= 8 * min(places):
            charts.log_axis(axes, "x")
            axes.tick_params(axis="x", which="minor", bottom=False)
        ticks = order[:: math.ceil(len(order) / 10)]
        names = [charts.shorten(write_value(variation.values[index])) for index in ticks]
        crowded = len(names) * max(map(len, names)) > 30
        rotation, alignment = (35, "right") if crowded else (0, "center")
        axes.set_xticks([places[index] for index in ticks], names, rotation=rotation, ha=alignment)

    name = "swept", metric.key, "by", variation.key, *variation.name
    return line_chart(name, variation.title, lines, metric, variation.key, x_axis)


def intervals(summary: Summary, group: Group) -> Iterator[IntervalChart]:
    """Chart each arm's difference from the baseline: its seeds, their mean, and the interval."""
    metric, baseline = summary.deciding, group.baseline.values(summary.deciding)
    rows = []
    for arm in group.others if len(summary.seeds) > 1 else ():
        if difference := group.difference(arm, metric):
            values = arm.values(metric)
            seeds = [values[seed] - baseline[seed] for seed in values if seed in baseline]
            style, lost = group.arms.index(arm), arm.describe_lost(metric)
            label = f"{arm.label} ({lost})" if lost else arm.label
            rows.append(Interval(label, difference.mean, difference.interval, seeds, style))
    better = "right" if metric.higher_is_better else "left"
    axis = f"{metric.name} minus the {group.role}'s ({better} is better)"
    description = f"Differences in {metric.name} from {group.baseline.label}"
    for title, name, part in _numbered(group.title, group.name, _pieces(rows, _ROWS)):
        yield IntervalChart(("differences", *name), title, description, part, axis)


def _pieces(items: list[Item], most: int) -> list[list[Item]]:
    """Cut into as few pieces of at most `most` items as can be, of about one size."""
    size = math.ceil(len(items) / math.ceil(len(items) / most)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _numbered(title: str, name: Name, parts: list[Item]) -> Iterator[tuple[str, Name, Item]]:
    """Give each part of a split chart a title and a name of its own."""
    for number, part in enumerate(parts, 1):
        if len(parts) == 1:
            yield title, name, part
        else:
            numbered = results.caption(title, f"part {number} of {len(parts)}")
            yield numbered, (*name, f"part{number}"), part


def _arm_variations(group: Group, key: str) -> Iterator[Variation]:
    varied = [arm for arm in group.arms if key in arm.first.varied]
    rows = results.gather(varied, lambda arm: (arm.first.arm, _without(arm.first.varied, key)))
    baseline = group.baseline
    for alike in results.gather(rows, lambda row: [arm.first.varied[key] for arm in row]):
        values = [arm.first.varied[key] for arm in alike[0]]
        series = [
            Series(label_without(row[0], key), group.arms.index(row[0]), row)
            for row in sorted(alike, key=lambda row: baseline not in row)
        ]
        if key not in baseline.first.varied:
            flat = Series(baseline.label, group.arms.index(baseline), [baseline] * len(values))
            series.insert(0, flat)
        yield from _split(Variation(key, group.title, group.name, values, series))


def _condition_variations(groups: Sequence[Group], key: str) -> Iterator[Variation]:
    for row in results.gather(groups, lambda group: _without(group.condition, key)):
        by_arm = zip(*(group.arms for group in row), strict=True)
        series = [Series(arms[0].label, style, list(arms)) for style, arms in enumerate(by_arm)]
        series.sort(key=lambda one: one.arms[0] is not row[0].baseline)
        fixed, values = _without(row[0].condition, key), [group.condition[key] for group in row]
        yield from _split(
            Variation(key, write_settings(fixed), results.name_of(fixed), values, series)
        )


def _split(variation: Variation) -> Iterator[Variation]:
    """Spread many series over several charts, each with the baseline's, which is the first."""
    if len(variation.values) < 2:
        return
    first, *rest = variation.series
    parts = _pieces(rest, _LINES - 1) or [[]]
    for title, name, part in _numbered(variation.title, variation.name, parts):
        yield replace(variation, title=title, name=name, series=[first, *part])


def _points(trial: TrialRecord, metric: Metric, clock: str) -> list[tuple[float, float]]:
    """A metric at each evaluation; or the training loss, averaged over blocks of steps."""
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
    """Return the line of the seeds' means at each x, in a band from their lowest to highest."""
    filled = [values or [math.nan] for values in seeds]
    means = [statistics.fmean(values) for values in filled]
    return Line(label, x, means, list(map(min, filled)), list(map(max, filled)), style)


def band_through(label: str, points: list[tuple[float, float]], style: int) -> Line:
    """Return the `band` through the (x, y) points of all seeds."""
    seeds: dict[float, list[float]] = {}
    for x, y in sorted(points, key=lambda point: point[0]):
        seeds.setdefault(x, []).append(y)
    return band(label, list(seeds), list(seeds.values()), style)


def line_chart(
    name: Name,
    subtitle: str,
    lines: list[Line],
    metric: Metric,
    x_title: str,
    x_axis: Callable[[Axes], None],
) -> LineChart:
    """Put lines in a chart, on a logarithmic scale if they span over a factor of ten."""
    ends = [
        y for line in lines for y in (*(line.low or ()), *(line.high or ())) if results.is_number(y)
    ]
    log = not metric.percent and min(ends) > 0 and max(ends) > 10 * min(ends)
    title = results.caption(metric.title, subtitle)
    return LineChart(name, title, lines, metric.title, x_title, x_axis, log)


def label_without(arm: Arm, key: str) -> str:
    """Return an arm's label without one key, for a line that is drawn over that key."""
    return f"{arm.first.arm} {write_settings(_without(arm.first.varied, key))}".strip()


def _without(settings: Json, key: str) -> Json:
    return {name: value for name, value in settings.items() if name != key}
