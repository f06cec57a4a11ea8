"""Rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Write a header and rows as CSV. A value that is missing or None leaves its cell empty."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_cell, columns))
    writer.writerows([_as_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _as_cell(value: object) -> object:
    """Keep a spreadsheet from running text that looks like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
