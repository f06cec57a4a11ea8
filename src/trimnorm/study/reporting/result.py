"""What `trimnorm.sweep` returns."""

import io
import json
from pathlib import Path
from typing import Any

from rich.console import Console

from trimnorm.common.tables import print_line
from trimnorm.report.page import in_frame
from trimnorm.study.reporting.page import render_report
from trimnorm.study.reporting.results import Summary
from trimnorm.study.reporting.summary import REPORT_FILE, as_json
from trimnorm.study.reporting.terminal import print_results


class StudySummary:
    """A study's results. `print` it for the verdict, or show it in a notebook for the report."""

    def __init__(self, summary: Summary, folder: Path) -> None:
        self._summary = summary
        self.folder = folder.absolute()

    def to_dict(self) -> dict[str, Any]:
        """A copy of what summary.json holds."""
        return json.loads(json.dumps(as_json(self._summary)))

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=80, color_system=None, force_jupyter=False)
        print_results(self._summary, console)
        print_line(console, f"Report: {self.folder / REPORT_FILE}")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")

    def _repr_html_(self) -> str:
        return in_frame(render_report(self._summary), "trimnorm study")
