"""`trimnorm report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that `trimnorm sweep` wrote.")
    ],
    against: Annotated[
        str | None,
        Option(
            metavar="ARM",
            help="Compare with this arm, in a report of its own.  [default: the first]",
        ),
    ] = None,
    export: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Write each figure as PDF and SVG, and each table as LaTeX and Markdown.",
        ),
    ] = None,
) -> None:
    """Show a study's results and rebuild its report. The study need not be finished."""
    from rich.console import Console

    from trimnorm.common.tables import print_line
    from trimnorm.study.reporting.export import write_export
    from trimnorm.study.reporting.summary import REPORT_FILE, file_name, refresh
    from trimnorm.study.reporting.terminal import print_export, print_results

    summary, console = refresh(folder, against), Console()
    print_results(summary, console)
    print_line(console, f"Report: {folder / file_name(REPORT_FILE, summary.against)}")
    if export is not None:
        print_export(write_export(summary, folder, export.expanduser()), console)
