"""What `sensitivity` returns."""

import copy
import json
from os import PathLike
from pathlib import Path
from typing import Any

from trimnorm.errors import UserError
from trimnorm.report.page import save_text
from trimnorm.simulation.record import Record
from trimnorm.simulation.text import summarise


class Sensitivity:
    """`print` it for a summary, or `save` it for the page."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def skip(self) -> list[str]:
        """The layers to keep wide, for `simulate`."""
        return list(self._record["skip"])

    def to_dict(self) -> dict[str, Any]:
        """A copy of every figure, as JSON's types. None stands for a number that is not finite."""
        return copy.deepcopy(dict(self._record))

    def save(self, path: str | PathLike[str]) -> None:
        """Write a self-contained page (.html), or the figures (.json)."""
        from trimnorm.simulation.page import render_sensitivity  # loads matplotlib

        path = Path(path).expanduser()
        if path.suffix.lower() in (".html", ".htm"):
            save_text(path, render_sensitivity(self._record))
        elif path.suffix.lower() == ".json":
            save_text(path, json.dumps(self._record, allow_nan=False))
        else:
            raise UserError(f"cannot save a sensitivity as {path}; name a .html or a .json file")

    def __repr__(self) -> str:
        return summarise(self._record)
