"""A table as Markdown, in GitHub's dialect."""

import html
import re

from trimnorm.common.tables import Table, printable

# Signs that mean something within a line, and the places by which a bare address becomes a link.
_SPECIAL = re.compile(r"[\\`*_\[\]|~^$@{}]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape(text: str) -> str:
    """Spell text so that Markdown shows it as it is, with no markup and no links."""
    return _SPECIAL.sub(r"\\\g<0>", html.escape(printable(text), quote=False)).strip()


def markdown_table(table: Table, caption: str) -> str:
    """Write a table under its caption.

    The caption must not start with a user's text, since the start of a line has more syntax than
    `escape` covers.
    """
    rows = []
    for row in (table.headings, *table.rows):
        texts = []
        for cell in row:
            bold = "**" if escape(cell.text) and "best" in cell.style else ""
            texts.append(f"{bold}{escape(cell.text)}{bold} {escape(cell.detail)}".strip())
        rows.append(texts)
    rows.insert(1, ["---:" if "num" in heading.style else "---" for heading in table.headings])
    lines = [escape(caption), "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"
