"""The benchmark's results in a terminal."""

from typing import Any

from rich.console import Console

from trimnorm.bench import records
from trimnorm.common.tables import Cell, Table, numeric, print_table

_WITHOUT_FAULTS = "Without page faults: the allocator keeps freed memory, as tcmalloc does."
_WITH_FAULTS = (
    "These times may include page faults, which flatter our layers. The benchmark rules them out "
    "only with glibc, and without --page-faults."
)


def introduce(console: Console, machine: dict[str, Any]) -> None:
    facts = dict(machine)
    page_faults = facts.pop("page_faults", None)
    console.print(", ".join(f"{key} {value}" for key, value in facts.items()))
    if page_faults is not None:
        console.print(_WITH_FAULTS if page_faults else _WITHOUT_FAULTS)
    console.print(
        "\nUnder '÷ peer' stands our time over that peer's, so below 1 we are faster: the median "
        "of interleaved rounds ± half the quartiles' range. A layer's time is forward plus "
        "backward, filtering on. "
        "'formula' is the same method in plain torch. Memory is ours over the stock layer's; "
        "'saved' is what is kept for backward. Bandwidth is the least possible traffic per second, "
        "as a share of a copy's.\n"
    )


def show(console: Console, table: records.Table) -> None:
    peers, figures = table.rows[0].ratios, table.rows[0].figures
    rows = []
    for row in table.rows:
        ratios = (_with_spread(row.ratios[peer]) for peer in peers)
        rest = (format(row.figures[x], ".0%" if x == "bandwidth" else ".2f") for x in figures)
        rows.append([Cell(text) for text in (row.case, f"{row.ms.median:.2f}", *ratios, *rest)])
    if peers and len(rows) > 2:
        means = (f"{mean:.2f}" for mean in table.geometric_means().values())
        rows.append([Cell(text, "best") for text in ("geometric mean", "", *means)])
    headings = map(numeric, ("ms", *(f"÷ {peer}" for peer in peers), *figures))
    print_table(Table(table.title, [Cell(""), *headings], rows), console)


def _with_spread(ratio: records.Spread) -> str:
    digits = 2 if ratio.median >= 0.1 else 3
    return f"{ratio.median:.{digits}f} ±{(ratio.high - ratio.low) / 2:.{digits}f}"
