"""The results and the verdict, for a terminal."""

from dataclasses import replace

from rich.console import Console
from rich.padding import Padding

from trimnorm.common.tables import Cell, numeric, print_line, print_table, styled
from trimnorm.common.words import count, listed
from trimnorm.study.reporting import tables, verdict
from trimnorm.study.reporting.export import Exported
from trimnorm.study.reporting.results import Summary
from trimnorm.tasks.metrics import VAL_LOSS
from trimnorm.tasks.residuals import MAE, R2

_MAX_GROUPS = 12
_MAX_FAILURES = 3
_MAX_SIDE_BY_SIDE = 3  # as many groups as fit in 80 columns


def print_results(summary: Summary, console: Console) -> None:
    """Print each group's results and verdict, then what the guards did and what went wrong."""
    deciding, groups = summary.deciding, summary.groups[:_MAX_GROUPS]
    # In a second table: the metric that would have decided, a regression's, and the user's.
    wanted = *summary.task.deciding[:1], MAE, R2, *summary.study.own_metrics
    further = [metric for metric in summary.metrics if metric in wanted and metric != deciding]
    console.print()
    for group in groups:
        # The loss gives way to the difference: both would not fit in 80 columns.
        metrics = [deciding] if group.others or deciding is VAL_LOSS else [deciding, VAL_LOSS]
        table = tables.final_figures(group, metrics, memory=True)
        if group.others:
            interval = " (95%)" if len(summary.seeds) > 1 else ""
            table.headings.insert(3, numeric(f"Minus {group.role}{interval}"))
            for row, arm in zip(table.rows, group.arms, strict=True):
                own = arm is group.baseline
                row.insert(3, Cell("") if own else tables.difference_cell(group, arm, deciding))
        print_table(table, console)
        if further:
            print_table(replace(tables.final_figures(group, further), title=""), console)
        findings = verdict.findings(summary, group)
        for finding in findings:
            tone = finding.outcome.tone if finding.outcome else ""
            console.print(Padding(styled(finding.text, tone), (0, 0, 0, 1), expand=False))
        if findings:
            console.print()
    if 1 < len(summary.groups) <= _MAX_SIDE_BY_SIDE:
        print_table(tables.side_by_side(summary, summary.groups), console)
    for table in tables.guard_catches(groups), tables.step_guard_actions(groups):
        if table.rows:
            print_table(table, console)
    if len(summary.groups) > _MAX_GROUPS:
        more = count(len(summary.groups) - _MAX_GROUPS, "more setting")
        console.print(f"Not shown: {more}. summary.csv has every trial.", highlight=False)
    failed = [trial for trial in summary.study.trials if trial.status == "failed"]
    for trial in failed[:_MAX_FAILURES]:
        text = f"Failed: {tables.trial_name(trial)}, seed {trial.seed}: {trial.error}"
        console.print(styled(text, "bad"))
    if progress := verdict.progress(summary):
        console.print(styled(progress, "warn"))
    if closing := verdict.obstacle(summary) or verdict.caveat(summary):
        console.print(styled(closing))


def print_export(exported: Exported, console: Console) -> None:
    """List the files of an export."""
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
