"""`trimnorm formats`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trimnorm.errors import UserError

_FORMATS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
_FORMATS += ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
_STDS = [0.0625, 0.25, 1, 1.5, 2, 4, 16]


def formats(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[FORMAT]...",
            help="Such as float8_e4m3fn, or widths such as e5m4.  [default: the usual ones]",
        ),
    ] = None,
    mean: Annotated[float, Option(help="The Gaussian's mean.")] = 0,
    std: Annotated[
        list[float] | None,
        Option(help="A deviation σ to list; may be repeated.  [default: 1/16 to 16]"),
    ] = None,
    out: Annotated[Path, Option(help="The page with the plots.")] = Path("formats.html"),
) -> None:
    """Show how well number formats hold a Gaussian, and at which deviation best."""
    from rich.console import Console

    from trimnorm.common.tables import print_table
    from trimnorm.report.formats import NOTE, format_tables, render_formats
    from trimnorm.report.page import save_text

    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must name an .html file, got {out}")
    names, stds = list(dict.fromkeys(names or _FORMATS)), std or _STDS
    tables, console = format_tables(names, mean, stds), Console(highlight=False)
    console.print(f"Mean {mean:g}. {NOTE}\n")
    for table in tables:
        print_table(table, console)
    save_text(out, render_formats(names, mean, stds, tables))
    print(f"Plots: {out}")
