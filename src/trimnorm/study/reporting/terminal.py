"""The results and the verdict, for a terminal."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from trimnorm.report.tables import Cell, Table
from trimnorm.study.progress import printable
from trimnorm.study.reporting import tables, verdict
from trimnorm.study.reporting.metrics import VAL_LOSS, count
from trimnorm.study.reporting.results import Group, Summary

_GROUPS = 12
_FAILURES = 3
_SIDE_BY_SIDE = 3  # as many groups as fit in 80 columns
_FIGURE_WIDTH = 30  # a difference with its interval; longer headings take two lines
_STYLES = {"good": "green", "bad": "red", "warn": "yellow", "best": "bold"}


def print_results(summary: Summary, console: Console) -> None:
    console.print()
    for group in summary.groups[:_GROUPS]:
        _print_table(_results(summary, group), console)
        findings = verdict.findings(summary, group)
        for finding in findings:
            tone = finding.outcome.tone if finding.outcome else ""
            console.print(Padding(_text(finding.text, tone), (0, 0, 0, 1), expand=False))
        if findings:
            console.print()
    if 1 < len(summary.groups) <= _SIDE_BY_SIDE:
        _print_table(tables.side_by_side(summary, summary.groups), console)
    if len(summary.groups) > _GROUPS:
        more = count(len(summary.groups) - _GROUPS, "more setting")
        console.print(f"Not shown: {more}. summary.csv has every trial.", highlight=False)
    failed = [trial for trial in summary.study.trials if trial.status == "failed"]
    for trial in failed[:_FAILURES]:
        text = f"Failed: {tables.trial_name(trial)}, seed {trial.seed}: {trial.error}"
        console.print(_text(text, "bad"))
    if progress := verdict.progress(summary):
        console.print(_text(progress, "warn"))
    if closing := verdict.obstacle(summary) or verdict.caveat(summary):
        console.print(_text(closing))


def _results(summary: Summary, group: Group) -> Table:
    deciding = summary.deciding
    # The loss gives way to the difference: both would not fit in 80 columns.
    second = [VAL_LOSS] if not group.others and deciding is not VAL_LOSS else []
    table = tables.final_figures(group, [deciding, *second])
    if not group.others:
        return table
    heading = "Minus control" if len(summary.seeds) == 1 else "Minus control (95%)"
    changes = [Cell(""), *(tables.difference_cell(group, arm, deciding) for arm in group.others)]
    rows = [[*row, change] for row, change in zip(table.rows, changes, strict=True)]
    return Table(table.title, [*table.headings, tables.numeric(heading)], rows)


def _print_table(table: Table, console: Console) -> None:
    if table.title:
        console.print(_text(table.title, "best"))
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for heading in table.headings:
        right = "num" in heading.style
        shown.add_column(
            _text(heading.text),
            justify="right" if right else "left",
            overflow="fold",
            max_width=_FIGURE_WIDTH if right else None,
        )
    for row in table.rows:
        shown.add_row(*(_text(f"{cell.text} {cell.detail}".strip(), cell.style) for cell in row))
    console.print(shown)
    console.print()


def _text(text: str, classes: str = "") -> Text:
    """Names come from users: neither markup nor an escape sequence in one takes effect."""
    styles = (_STYLES[name] for name in classes.split() if name in _STYLES)
    return Text(printable(text), " ".join(styles))
