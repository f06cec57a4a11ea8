"""What `trimnorm.sweep` returns."""

import io
import json
from pathlib import Path

from rich.console import Console

from trimnorm.common.tables import print_line
from trimnorm.report.result import Json, Result
from trimnorm.study.reporting.page import render_report
from trimnorm.study.reporting.results import Summary
from trimnorm.study.reporting.summary import REPORT_FILE, as_json
from trimnorm.study.reporting.terminal import print_results


class StudySummary(Result[Summary]):
    """A study's results. Print it for the verdict, or show it in a notebook for the report.

    Attributes:
        folder: the study's folder, which holds `report.html` and every trial.

    Examples:
        >>> results = trimnorm.sweep("quickstart")
        >>> print(results)
        >>> results.save("quickstart.html")
    """

    noun = "study"

    def __init__(self, summary: Summary, folder: Path) -> None:
        super().__init__(summary)
        self.folder = folder.absolute()

    def to_dict(self) -> Json:
        """Copy what `summary.json` holds.

        - `format_version`: 1. Later releases may add keys.
        - `name`: the study's. `baseline`: the label of the arm that others are compared with.
        - `trials`: those that have ended, each with its `arm`, `settings`, `seed`, `status`
          (`"finished"`, `"diverged"` or `"failed"`), `metrics` by name, `peak_memory` in
          bytes, `backend` (the kernels that ran), `weights_sha256`, `folder` and `error`.
        - `unfinished`: how many trials have not ended.
        - `comparisons`: one for each other arm at each value of the lists, with its `arm`,
          `settings`, deciding `metric`, `verdict` (`"better"`, `"worse"`, `"undecided"`,
          `"identical"`, `"unstable"` or `"too_few"`) and `differences`: for each metric the
          number of `pairs`, their `mean`, their standard deviation `spread`, the `interval`
          and the `seeds_to_settle`.

        Returns:
            A dict with those keys. A figure that is not finite, or was not measured, is None.

        Examples:
            >>> results.to_dict()["comparisons"][0]["verdict"]
            'undecided'
        """
        return json.loads(json.dumps(as_json(self._record)))

    def _summary(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=80, color_system=None, force_jupyter=False)
        print_results(self._record, console)
        print_line(console, f"Report: {self.folder / REPORT_FILE}")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")

    def _page(self) -> str:
        return render_report(self._record)
