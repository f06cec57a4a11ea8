"""What an inspection found, and the ways to look at it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

from trimnorm.common.spreadsheet import csv_text
from trimnorm.errors import UserError
from trimnorm.inspection.record import FORMAT_VERSION, Record, Suspect
from trimnorm.inspection.reporting.text import summarise
from trimnorm.report.page import in_frame, save_text


class Inspection:
    """`print` it for a summary, `save` it for the page, or show it in a notebook."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._file: str | PathLike[str] | None = None

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read back what `save` wrote as JSON."""
        try:
            record = json.loads(Path(path).expanduser().read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"cannot read {path} as an inspection's JSON: {error}") from error
        fields = {"format_version", "findings", "layers"}
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise UserError(f"{path} has no format_version; give a .json file that save() wrote")
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {record['format_version']}, but this release reads "
                f"up to {FORMAT_VERSION}; upgrade trimnorm"
            )
        if not fields <= record.keys():
            raise UserError(f"{path} is not an inspection; give a .json file that save() wrote")
        found = cls(cast(Record, record))
        found._file = path
        with found._blaming_the_file():
            summarise(found._record)
            json.dumps(record, allow_nan=False)
        return found

    def to_dict(self) -> dict[str, Any]:
        """A copy of every figure, as JSON's types. None stands for a number that is not finite."""
        return _copied(self._record)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a self-contained page (.html), the figures (.json), or the suspects (.csv)."""
        path = checked_destination(path)
        writers = {".json": self._json, ".csv": self._suspects_csv}
        save_text(path, writers.get(path.suffix.lower(), self._page)())

    def __repr__(self) -> str:
        return summarise(self._record)

    def _repr_html_(self) -> str:
        return in_frame(self._page(), "trimnorm inspection")

    def _json(self) -> str:
        return json.dumps(self._record, allow_nan=False)

    def _suspects_csv(self) -> str:
        if "suspects" not in self._record:
            raise UserError(
                f"{self._file} is from a release without suspects; inspect the model again"
            )
        with self._blaming_the_file():
            return csv_text(list(Suspect.__annotations__), self._record["suspects"])

    def _page(self) -> str:
        from trimnorm.inspection.reporting.page import render_inspection  # loads matplotlib

        with self._blaming_the_file():
            return render_inspection(self._record)

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """A damaged record can fail in any way, and some of it is read only by the page."""
        try:
            yield
        except Exception as error:
            if self._file is None:
                raise
            raise UserError(
                f"{self._file} is damaged ({type(error).__name__}: {error}); "
                "give a .json file as save() wrote it, or inspect the model again"
            ) from error


def checked_destination(path: str | PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm", ".json", ".csv") or path.is_dir():
        raise UserError(
            f"cannot save an inspection as {path}; name a .html or a .json file, "
            "or a .csv for the suspects"
        )
    return path


def _copied(value: Any) -> Any:
    """Like deepcopy, but without visiting each of a few hundred thousand numbers."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_copied, value)) if value and isinstance(value[0], dict) else value.copy()
    return value
