"""The benchmark's results in a terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from trimnorm.bench.records import Spread, Table


def introduce(console: Console, machine: dict[str, Any]) -> None:
    console.print(", ".join(f"{key} {value}" for key, value in machine.items()))
    console.print(
        "\nUnder '÷ peer' stands our time over that peer's, so below 1 we are faster: the median "
        "of interleaved rounds ± half the quartiles' range. A layer's time is forward plus "
        "backward, filtering on. "
        "'formula' is the same method in plain torch. Memory is ours over the stock layer's; "
        "'saved' is what is kept for backward. Bandwidth is the least possible traffic per second, "
        "as a share of a copy's.\n"
    )


def show(console: Console, table: Table) -> None:
    peers, figures = list(table.rows[0].ratios), list(table.rows[0].figures)
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    grid.add_column("", no_wrap=True)
    for heading in ["ms", *(f"÷ {peer}" for peer in peers)]:
        grid.add_column(heading, justify="right", no_wrap=True)
    for heading in figures:
        grid.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    for row in table.rows:
        grid.add_row(
            row.case,
            f"{row.ms.median:.2f}",
            *(_with_spread(row.ratios[peer]) for peer in peers),
            *(
                format(row.figures[name], ".0%" if name == "bandwidth" else ".2f")
                for name in figures
            ),
        )
    if peers and len(table.rows) > 2:
        means = (f"{mean:.2f}      " for mean in table.geometric_means().values())
        grid.add_row(
            "geometric mean", "", *(mean.replace(" ", "\u00a0") for mean in means), style="bold"
        )
    console.print(table.title, style="bold")
    console.print(grid)
    console.print()


def _with_spread(ratio: Spread) -> str:
    return f"{ratio.median:.2f} ±{(ratio.high - ratio.low) / 2:.2f}"
