import io

from rich.console import Console

from trimnorm.common.tables import Cell, Table, numeric, print_table


def test_headings_break_before_a_name_is_folded():
    name = "backbone.body.layer4.2.downsample.1"
    headings = [Cell("Layer"), *(numeric(f"saved memory {index}") for index in range(4))]
    console = Console(file=io.StringIO(), width=80)
    print_table(Table("", headings, [[Cell(name), *[Cell("1.00")] * 4]]), console)
    rows = [line.split() for line in console.file.getvalue().splitlines()]
    assert [name, *["1.00"] * 4] in rows
