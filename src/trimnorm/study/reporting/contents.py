"""Which charts and tables a report has. The page and the export both show these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from trimnorm.common.tables import Table
from trimnorm.report.drawings import Chart
from trimnorm.study.reporting import figures, prediction, rankings, settings, tables
from trimnorm.study.reporting.diagnostics import VIEWS, diagnostic_chart
from trimnorm.study.reporting.results import Group, Name, Summary, gather

# Past these a page is too long to read and too slow to draw. summary.csv has every trial.
MAX_GROUPS = 50
MAX_PANELS = 12
MAX_ARMS = 60  # in the chart of differences and the table of filtered values
_COLUMNS = 5  # groups side by side in one table

NamedTables = list[tuple[Name, Table]]  # the name tells each from the others of its kind


@dataclass(frozen=True)
class Contents:
    """What a report shows. It is `abridged` if the study is too large to show whole."""

    groups: list[Group]
    charts: dict[str, list[Chart]]  # by kind, as are the tables; none is empty
    tables: dict[str, NamedTables]
    abridged: bool


def contents(summary: Summary) -> Contents:
    """Build every chart and table that has something to show."""
    groups = summary.groups[:MAX_GROUPS]
    detailed = groups if len(groups[0].arms) <= MAX_ARMS else []
    panels = [panel for group in summary.groups for panel in figures.panels(group)]
    variations = list(islice(figures.variations(summary), MAX_PANELS + 1))
    abridged = detailed != summary.groups or max(len(panels), len(variations)) > MAX_PANELS
    panels, variations = panels[:MAX_PANELS], variations[:MAX_PANELS]

    paired = (chart for group in detailed for chart in prediction.paired_charts(summary, group))
    charts: dict[str, Sequence[Chart | None]] = {
        "differences": [
            chart for group in detailed[:MAX_PANELS] for chart in figures.intervals(summary, group)
        ],
        "curves": [
            figures.curves(summary, panel, metric) for metric in summary.metrics for panel in panels
        ],
        "swept": [
            figures.against_value(variation, metric)
            for alike in gather(variations, lambda variation: variation.key)
            for metric in summary.metrics
            for variation in alike
        ],
        "predicted": list(islice(paired, 2 * MAX_PANELS)),
        "diagnostics": [diagnostic_chart(view, panel) for view in VIEWS for panel in panels],
    }

    def each(chosen: Sequence[Group], table: Callable[[Group], Table]) -> NamedTables:
        return [(group.name, table(group)) for group in chosen]

    trials = summary.study.trials
    compared = groups if groups[0].others else []
    stepwise = summary.task.by_step or any(trial.config.train.eval_at for trial in trials)
    troubled = [trial for trial in trials if trial.status in ("diverged", "failed")]
    starts = range(0, len(groups), _COLUMNS) if len(groups) > 1 else ()
    kinds: dict[str, NamedTables] = {
        "side-by-side": [
            ((), tables.side_by_side(summary, groups[start : start + _COLUMNS])) for start in starts
        ],
        "differences": each(compared, partial(tables.differences, summary)),
        "seeds": each(compared, partial(tables.seeds_to_settle, summary)),
        "predicted": each(detailed, partial(prediction.beside_results, summary)),
        "rankings": each(compared, partial(rankings.rankings, summary)),
        "final": each(groups, partial(tables.final_figures, metrics=summary.metrics, memory=True)),
        "evaluations": each(groups if stepwise else [], partial(tables.by_step, summary)),
        "paper": each(groups, partial(rankings.figures_beside_the_paper, summary)),
        "paper-rankings": [
            (group.name, table)
            for group in groups
            for table in rankings.rankings_beside_the_paper(summary, group)
        ],
        "guard": [((), tables.guard_catches(groups))],
        "step-guard": [((), tables.step_guard_actions(groups))],
        "filtered": each(detailed, tables.filtered_shares),
        "settings": [((), settings.setup(summary))],
        "troubled": [((), tables.trial_list(summary, troubled))],
        "trials": [((), tables.trial_list(summary, trials))],
    }
    return Contents(
        groups,
        {kind: [chart for chart in drawn if chart] for kind, drawn in charts.items()},
        {kind: [pair for pair in named if pair[1].rows] for kind, named in kinds.items()},
        abridged,
    )
