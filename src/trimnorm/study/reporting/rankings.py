"""Arms in order of each metric, and a paper's own rankings and figures beside ours."""

import statistics
from collections.abc import Iterator
from itertools import zip_longest

from trimnorm.common.tables import MISSING, Cell, Table
from trimnorm.report.page import number
from trimnorm.study.reporting.results import Arm, Group, Summary, caption
from trimnorm.study.reporting.verdict import Outcome, judge
from trimnorm.study.schema import Json, write_settings
from trimnorm.tasks.metrics import Metric


def rankings(summary: Summary, group: Group) -> Table:
    """Tabulate the arms from best to worst in each metric."""
    headings = [Cell(metric.heading) for metric in summary.metrics]
    columns = [_ranked(group, group.arms, metric) for metric in summary.metrics]
    return _places(group.title, headings, columns)


def rankings_beside_the_paper(summary: Summary, group: Group) -> Iterator[Table]:
    """For each metric that the paper ranks by, our order of the same arms beside its own."""
    metrics = {metric.key: metric for metric in summary.reported}
    for ranking in (summary.study.paper or {}).get("rankings", []):
        metric = metrics.get(ranking["metric"])
        arms = [arm for entry in ranking["order"] for arm in _matching(group, entry)]
        if metric and arms:
            theirs = []
            for entry in ranking["order"]:
                ours = _matching(group, entry)
                written = f"{entry['arm']} {write_settings(entry.get('settings', {}))}".strip()
                theirs.append(Cell(ours[0].label if len(ours) == 1 else written))
            title = caption(f"Ranking by {metric.name}", group.title)
            headings = [Cell("Ours"), Cell("The paper's", "shaded")]
            yield _places(title, headings, [_ranked(group, arms, metric), theirs])


def figures_beside_the_paper(summary: Summary, group: Group) -> Table:
    """Tabulate the paper's figures beside ours for the same arms and steps."""
    figures = (summary.study.paper or {}).get("figures", [])
    metrics = [
        metric
        for metric in summary.reported
        if any(metric.key in entry["metrics"] for entry in figures)
    ]
    headings = [Cell("Arm")]
    for metric in metrics:
        headings.append(Cell(f"{metric.title}, ours", "num"))
        headings.append(Cell(f"{metric.title}, the paper's", "num shaded"))
    # As many decimals as the paper gave.
    published = [value for entry in figures for value in entry["metrics"].values()]
    spec = ".2f" if all(round(value, 2) == value for value in published) else ".3f"
    rows = []
    for entry in figures:
        step = entry.get("step")
        for arm in _matching(group, entry):
            row = [Cell(arm.label if step is None else f"{arm.label}, step {step:,}")]
            for metric in metrics:
                ours = arm.values(metric).values() if step is None else arm.values_at(metric, step)
                theirs = number(entry["metrics"].get(metric.key), spec)
                row += [Cell(metric.write_mean(ours)), Cell(theirs)]
            rows.append(row)
    return Table(group.title, headings, rows)


def _places(title: str, headings: list[Cell], columns: list[list[Cell]]) -> Table:
    places = zip_longest(*columns, fillvalue=Cell(MISSING))
    rows = [[Cell(str(place)), *row] for place, row in enumerate(places, 1)]
    return Table(title, [Cell("Rank"), *headings], rows)


def _ranked(group: Group, candidates: list[Arm], metric: Metric) -> list[Cell]:
    """Best first, in an order and with marks that can't contradict the verdict."""

    def stable(arm: Arm) -> bool:
        return judge(group, arm, metric) is not Outcome.UNSTABLE

    def score(arm: Arm) -> float:
        # Where seeds are missing, plain means could put an arm on the wrong side of the baseline.
        difference = group.difference(arm, metric)
        mean = statistics.fmean((group.baseline if difference else arm).values(metric).values())
        return metric.direction * (mean + (difference.mean if difference else 0))

    measured = (arm for arm in candidates if arm.values(metric))
    arms = sorted(measured, key=lambda arm: (not stable(arm), -score(arm)))
    cells = []
    for arm in arms:
        gap = group.difference(arm, metric, minus=arms[0])
        behind = not stable(arm) or (gap is not None and gap.sign == -metric.direction)
        mark = "" if arm is arms[0] or behind else "≈ "
        cause = "diverged" if arm.with_status("diverged") else "not finite"
        cells.append(Cell(mark + arm.label + f" (some {cause})" * bool(arm.lost_seeds(metric))))
    return cells


def _matching(group: Group, entry: Json) -> list[Arm]:
    """The arms that an entry of the study's [paper] table names."""
    settings = entry.get("settings", {})
    return [
        arm
        for arm in group.arms
        if arm.first.arm == entry["arm"] and settings.items() <= arm.first.settings.items()
    ]
