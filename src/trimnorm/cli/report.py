from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that `trimnorm sweep` wrote.")
    ],
) -> None:
    """Show a study's results and rebuild its report. The study need not be finished."""
    from rich.console import Console

    from trimnorm.study.reporting.summary import REPORT_FILE, refresh
    from trimnorm.study.reporting.terminal import print_results

    print_results(refresh(folder), Console())
    print(f"Report: {folder / REPORT_FILE}")
