"""Assemble report.html."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from trimnorm.common.tables import Table
from trimnorm.common.words import count
from trimnorm.report.page import Figure, render_page
from trimnorm.study.reporting import figures, prediction, rankings, tables, verdict
from trimnorm.study.reporting.diagnostics import diagnostic_charts
from trimnorm.study.reporting.results import Summary, gather

# Past these a page is too long to read and too slow to draw. summary.csv has every trial.
MAX_GROUPS = 50
MAX_PANELS = 12
MAX_ARMS = 60  # in the chart of differences and the table of filtered values
_COLUMNS = 5  # groups side by side in one table


def render_report(summary: Summary) -> str:
    study, groups = summary.study, summary.groups[:MAX_GROUPS]
    compared = groups if groups[0].others else []
    all_panels = [panel for group in summary.groups for panel in figures.panels(group)]
    all_variations = list(islice(figures.variations(summary), MAX_PANELS + 1))
    detailed = groups if len(groups[0].arms) <= MAX_ARMS else []
    columns = [groups[start : start + _COLUMNS] for start in range(0, len(groups), _COLUMNS)]
    troubled = [trial for trial in study.trials if trial.status in ("diverged", "failed")]
    curves = (
        figures.curves(summary, panel, metric)
        for metric in summary.metrics
        for panel in all_panels[:MAX_PANELS]
    )
    varied = {
        alike[0].key: _drawn(
            figures.against_value(variation, metric)
            for metric in summary.metrics
            for variation in alike
        )
        for alike in gather(all_variations[:MAX_PANELS], lambda variation: variation.key)
    }
    paired = (chart for group in detailed for chart in prediction.paired_charts(summary, group))
    stepwise = summary.task.by_step or any(t.config.train.eval_at for t in study.trials)
    return render_page(
        Path(__file__).with_name("templates") / "study.html",
        title=study.name,
        description=study.description,
        size=describe_size(summary),
        progress=verdict.progress(summary),
        abridged=len(groups) < len(summary.groups)
        or max(len(all_panels), len(all_variations)) > MAX_PANELS
        or len(groups[0].arms) > MAX_ARMS,
        verdicts=[(group.title, verdict.findings(summary, group)) for group in groups],
        obstacle=verdict.obstacle(summary),
        caveat=verdict.caveat(summary),
        side_by_side=[tables.side_by_side(summary, row) for row in columns if len(groups) > 1],
        control=groups[0].control.label,
        comparisons=len(groups[0].others),
        deciding=summary.deciding.name,
        one_seed=len(summary.seeds) == 1,
        corrupted=any(trial.config.data.corrupt_fraction for trial in study.trials),
        intervals=_drawn(figures.intervals(summary, group) for group in detailed[:MAX_PANELS]),
        differences=[tables.differences(summary, group) for group in compared],
        curves=_drawn(curves),
        varied={key: charts for key, charts in varied.items() if charts},
        predictions=_filled(prediction.beside_results(summary, group) for group in detailed),
        predicted=list(islice(paired, 2 * MAX_PANELS)),
        diagnostics=_drawn(diagnostic_charts(all_panels[:MAX_PANELS])),
        rankings=_filled(rankings.rankings(summary, group) for group in compared),
        finals=[tables.final_figures(group, summary.metrics) for group in groups],
        by_step=_filled(tables.by_step(summary, group) for group in groups if stepwise),
        paper=study.paper,
        published=_filled(rankings.figures_beside_the_paper(summary, group) for group in groups),
        published_rankings=[
            table
            for group in groups
            for table in rankings.rankings_beside_the_paper(summary, group)
        ],
        catches=tables.guard_catches(groups),
        shares=_filled(tables.filtered_shares(group) for group in detailed),
        troubled=tables.trial_list(summary, troubled),
        trials=tables.trial_list(summary, study.trials),
        setup=tables.setup(summary),
    )


def describe_size(summary: Summary) -> str:
    factors = [count(len(summary.groups[0].arms), "arm"), count(len(summary.seeds), "seed")]
    if len(summary.groups) > 1:
        factors.insert(1, count(len(summary.groups), "setting"))
    return f"{' × '.join(factors)} = {count(len(summary.study.trials), 'trial')}"


def _drawn(charts: Iterable[Figure | None]) -> list[Figure]:
    return [chart for chart in charts if chart]


def _filled(candidates: Iterable[Table]) -> list[Table]:
    return [table for table in candidates if table.rows]
