"""The results and the verdict, for a terminal."""

from dataclasses import replace

from rich.console import Console
from rich.padding import Padding

from trimnorm.common.tables import Cell, Table, numeric, print_line, print_table, styled
from trimnorm.common.words import count, listed
from trimnorm.study.reporting import tables, verdict
from trimnorm.study.reporting.export import Exported
from trimnorm.study.reporting.results import Group, Summary
from trimnorm.tasks.metrics import VAL_LOSS, Metric
from trimnorm.tasks.residuals import MAE, R2

_GROUPS = 12
_FAILURES = 3
_SIDE_BY_SIDE = 3  # as many groups as fit in 80 columns


def print_results(summary: Summary, console: Console) -> None:
    console.print()
    for group in summary.groups[:_GROUPS]:
        print_table(_results(summary, group), console)
        if further := _further(summary):
            print_table(replace(tables.final_figures(group, further), title=""), console)
        findings = verdict.findings(summary, group)
        for finding in findings:
            tone = finding.outcome.tone if finding.outcome else ""
            console.print(Padding(styled(finding.text, tone), (0, 0, 0, 1), expand=False))
        if findings:
            console.print()
    if 1 < len(summary.groups) <= _SIDE_BY_SIDE:
        print_table(tables.side_by_side(summary, summary.groups), console)
    if (catches := tables.guard_catches(summary.groups[:_GROUPS])).rows:
        print_table(catches, console)
    if len(summary.groups) > _GROUPS:
        more = count(len(summary.groups) - _GROUPS, "more setting")
        console.print(f"Not shown: {more}. summary.csv has every trial.", highlight=False)
    failed = [trial for trial in summary.study.trials if trial.status == "failed"]
    for trial in failed[:_FAILURES]:
        text = f"Failed: {tables.trial_name(trial)}, seed {trial.seed}: {trial.error}"
        console.print(styled(text, "bad"))
    if progress := verdict.progress(summary):
        console.print(styled(progress, "warn"))
    if closing := verdict.obstacle(summary) or verdict.caveat(summary):
        console.print(styled(closing))


def print_export(exported: Exported, console: Console) -> None:
    for noun, written in ("figure", exported.charts), ("table", exported.tables):
        print_line(console, f"Wrote {count(len(written), noun)} to {exported.folder}")
        for first, *others in written:
            endings = [f".{name.rpartition('.')[2]}" for name in others]
            print_line(console, f"  {', '.join([first, *endings])}")
    if exported.outdated:
        names = listed(exported.outdated, 12)
        print_line(console, f"Left from an earlier export, and not brought up to date: {names}")
    if exported.abridged:
        print_line(console, "Like the report, these show only the first part of so large a study.")


def _further(summary: Summary) -> list[Metric]:
    """Beside the one that decides: the one that would have, a regression's, and the user's."""
    wanted = *summary.task.deciding[:1], MAE, R2, *summary.study.own_metrics
    return [metric for metric in summary.metrics if metric in wanted and metric != summary.deciding]


def _results(summary: Summary, group: Group) -> Table:
    deciding = summary.deciding
    # The loss gives way to the difference: both would not fit in 80 columns.
    second = [VAL_LOSS] if not group.others and deciding is not VAL_LOSS else []
    table = tables.final_figures(group, [deciding, *second])
    if not group.others:
        return table
    heading = f"Minus {group.role}" + " (95%)" * (len(summary.seeds) > 1)
    changes = [
        Cell("") if arm is group.baseline else tables.difference_cell(group, arm, deciding)
        for arm in group.arms
    ]
    rows = [[*row, change] for row, change in zip(table.rows, changes, strict=True)]
    return Table(table.title, [*table.headings, numeric(heading)], rows)
