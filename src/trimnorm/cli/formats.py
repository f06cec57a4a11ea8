"""`trimnorm formats`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def formats(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[FORMAT]...",
            help="Such as int8, float8_e4m3fn, or widths such as e5m4.  [default: the usual ones]",
        ),
    ] = None,
    mean: Annotated[float, Option(help="The Gaussian's mean.")] = 0,
    std: Annotated[
        list[float] | None,
        Option(help="A deviation σ to list; may be repeated.  [default: 1/16 to 16]"),
    ] = None,
    out: Annotated[Path, Option(help="The page with the plots.")] = Path("formats.html"),
) -> None:
    """Show how well each number format holds a Gaussian."""
    from trimnorm.formats.reporting import report_formats

    report_formats(names or [], mean, std or [], out)
