"""A table record in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from trimnorm.report.tables import Table


def print_table(table: Table, console: Console) -> None:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in table.headings:
        grid.add_column(
            Text(heading.text), justify="right" if heading.style else "left", overflow="fold"
        )
    grid.columns[0].no_wrap = True
    for row in table.rows:
        grid.add_row(*(Text(cell.text) for cell in row))
    console.print(Text(f"\n{table.title}", style="bold"), grid)
