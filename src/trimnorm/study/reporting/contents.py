"""Which charts and tables a report has. The page and the export both show these."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from trimnorm.common.tables import Table
from trimnorm.report.drawings import Chart
from trimnorm.study.reporting import figures, prediction, rankings, settings, tables
from trimnorm.study.reporting.diagnostics import diagnostic_charts
from trimnorm.study.reporting.results import Group, Name, Summary, gather

# Past these a page is too long to read and too slow to draw. summary.csv has every trial.
MAX_GROUPS = 50
MAX_PANELS = 12
MAX_ARMS = 60  # in the chart of differences and the table of filtered values
_COLUMNS = 5  # groups side by side in one table

Named = list[tuple[Name, Table]]  # each with the words that tell it from the others of its kind


@dataclass(frozen=True)
class Contents:
    groups: list[Group]
    charts: dict[str, list[Chart]]  # by kind, as are the tables; none is empty
    tables: dict[str, Named]
    abridged: bool


def contents(summary: Summary) -> Contents:
    groups = summary.groups[:MAX_GROUPS]
    detailed = groups if len(groups[0].arms) <= MAX_ARMS else []
    panels = [panel for group in summary.groups for panel in figures.panels(group)]
    variations = list(islice(figures.variations(summary), MAX_PANELS + 1))
    abridged = detailed != summary.groups or max(len(panels), len(variations)) > MAX_PANELS
    charts = _charts(summary, detailed, panels[:MAX_PANELS], variations[:MAX_PANELS])
    return Contents(groups, charts, _tables(summary, groups, detailed), abridged)


def _charts(
    summary: Summary,
    groups: list[Group],
    panels: list[figures.Panel],
    variations: list[figures.Variation],
) -> dict[str, list[Chart]]:
    paired = (chart for group in groups for chart in prediction.paired_charts(summary, group))
    kinds: dict[str, Iterable[Chart | None]] = {
        "differences": (
            chart for group in groups[:MAX_PANELS] for chart in figures.intervals(summary, group)
        ),
        "curves": (
            figures.curves(summary, panel, metric) for metric in summary.metrics for panel in panels
        ),
        "swept": (
            figures.against_value(variation, metric)
            for alike in gather(variations, lambda variation: variation.key)
            for metric in summary.metrics
            for variation in alike
        ),
        "predicted": islice(paired, 2 * MAX_PANELS),
        "diagnostics": diagnostic_charts(panels),
    }
    return {kind: [chart for chart in charts if chart] for kind, charts in kinds.items()}


def _tables(summary: Summary, groups: list[Group], detailed: list[Group]) -> dict[str, Named]:
    def each(chosen: Sequence[Group], table: Callable[[Group], Table]) -> Named:
        return [(group.name, table(group)) for group in chosen]

    trials = summary.study.trials
    compared = groups if groups[0].others else []
    stepwise = summary.task.by_step or any(trial.config.train.eval_at for trial in trials)
    troubled = [trial for trial in trials if trial.status in ("diverged", "failed")]
    starts = range(0, len(groups), _COLUMNS) if len(groups) > 1 else ()
    kinds: dict[str, Named] = {
        "side-by-side": [
            ((), tables.side_by_side(summary, groups[start : start + _COLUMNS])) for start in starts
        ],
        "differences": each(compared, partial(tables.differences, summary)),
        "seeds": each(compared, partial(tables.seeds_to_settle, summary)),
        "predicted": each(detailed, partial(prediction.beside_results, summary)),
        "rankings": each(compared, partial(rankings.rankings, summary)),
        "final": each(groups, partial(tables.final_figures, metrics=summary.metrics)),
        "evaluations": each(groups if stepwise else [], partial(tables.by_step, summary)),
        "paper": each(groups, partial(rankings.figures_beside_the_paper, summary)),
        "paper-rankings": [
            (group.name, table)
            for group in groups
            for table in rankings.rankings_beside_the_paper(summary, group)
        ],
        "guard": [((), tables.guard_catches(groups))],
        "filtered": each(detailed, tables.filtered_shares),
        "settings": [((), settings.setup(summary))],
        "troubled": [((), tables.trial_list(summary, troubled))],
        "trials": [((), tables.trial_list(summary, trials))],
    }
    return {kind: [pair for pair in named if pair[1].rows] for kind, named in kinds.items()}
