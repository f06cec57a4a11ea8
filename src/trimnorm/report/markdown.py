"""A table as Markdown, in GitHub's dialect."""

import html
import re

from trimnorm.common.tables import Cell, Table, printable

# Signs that mean something within a line, and the places by which a bare address becomes a link.
_SPECIAL = re.compile(r"[\\`*_\[\]|~^$@{}]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", html.escape(printable(text), quote=False)).strip()


def markdown_table(table: Table, caption: str) -> str:
    """The caption must start with words of the caller's, since a line's start has more syntax."""
    rows = [list(map(_cell, row)) for row in (table.headings, *table.rows)]
    rows.insert(1, ["---:" if "num" in heading.style else "---" for heading in table.headings])
    lines = [escape(caption), "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def _cell(cell: Cell) -> str:
    text = escape(cell.text)
    if text and "best" in cell.style:
        text = f"**{text}**"
    return f"{text} {escape(cell.detail)}".strip()
