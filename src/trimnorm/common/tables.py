"""A table as a record, and the one way in which it reaches a terminal.

`report/templates/parts.html` lays out the same record on a page.
"""

import io
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # rich loads on use, since `import trimnorm` comes here for `status`
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

MISSING = "–"  # stands for a figure that there is not
_STYLES = {"good": "green", "bad": "red", "warn": "yellow", "best": "bold"}
_FIGURE_WIDTH = 30  # a difference with its interval; longer headings take two lines
_UNLIMITED = 10_000  # columns


@dataclass(frozen=True)
class Cell:
    """One cell or heading of a `Table`."""

    text: str
    style: str = ""  # classes of style.css
    detail: str = ""  # smaller, under the text
    tag: str | None = None  # show the text as a tag: "good", "bad", "warn" or "plain"
    bar: float | None = None  # the share of the cell to fill, from 0 to 1


@dataclass(frozen=True)
class Table:
    """Rows of cells, each named by its first. A heading's style applies to its whole column."""

    title: str
    headings: list[Cell]
    rows: list[list[Cell]]


def numeric(heading: str) -> Cell:
    """Make the heading of a column of numbers, which are aligned on the right."""
    return Cell(heading, "num")


def printable(text: str, replacement: str = " ") -> str:
    """Replace control characters, so that a user's names cannot steer the terminal."""
    return "".join(character if character.isprintable() else replacement for character in text)


def encodable(text: str) -> str:
    """Escape what stdout's encoding lacks. A minus sign becomes "-", so that it stays one."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(str.maketrans("−–─", "---"))
    return text.encode(encoding, "backslashreplace").decode(encoding)


def styled(text: str, classes: str = "") -> "Text":
    """Turn text into rich's, never read as markup, in the colours of these `Cell` styles."""
    from rich.text import Text

    style = " ".join(filter(None, map(_STYLES.get, classes.split())))
    return Text(encodable(printable(text)), style)


def print_line(console: "Console", text: str) -> None:
    """Print one line without wrapping it, so that a path in it can be copied."""
    console.print(styled(text), soft_wrap=True)


def print_table(table: Table, console: "Console") -> None:
    """Print a table under its title, fitted to the console's width."""
    if table.title:
        console.print(styled(table.title, "best"))
    grid = _grid(table, ruled=True)
    unlimited = console.options.update_width(_UNLIMITED)
    if console.measure(grid, options=unlimited).maximum > console.width:
        # Headings break first. Left alone, rich folds the widest column, which holds the names.
        for column, heading in zip(grid.columns, table.headings, strict=True):
            parts = [*map(styled, heading.text.split()), *column.cells]
            needed = max((console.measure(part).maximum for part in parts), default=1)
            column.max_width = min(needed, column.max_width or needed)
    console.print(grid, "")


def table_lines(table: Table) -> list[str]:
    """Lay out a table as plain lines for a `repr`: without its title, colour or wrapping."""
    from rich.console import Console

    text = io.StringIO()
    plain = Console(file=text, width=_UNLIMITED, color_system=None, force_jupyter=False)
    plain.print(_grid(table, ruled=False))
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _grid(table: Table, *, ruled: bool) -> "Grid":
    """Build rich's table, if `ruled` with a line under the headings."""
    from rich.box import SIMPLE_HEAD
    from rich.table import Table as Grid

    box = SIMPLE_HEAD if ruled else None
    grid = Grid(box=box, pad_edge=False, show_edge=False, collapse_padding=ruled)
    for heading in table.headings:
        right = "num" in heading.style
        grid.add_column(
            styled(heading.text),
            justify="right" if right else "left",
            overflow="fold",
            max_width=_FIGURE_WIDTH if right else None,
        )
    for row in table.rows:
        grid.add_row(*(styled(f"{cell.text} {cell.detail}".strip(), cell.style) for cell in row))
    return grid
