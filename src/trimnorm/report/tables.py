"""Tables and figures as records, which `parts.html` lays out."""

from dataclasses import dataclass

from markupsafe import Markup


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # classes of style.css
    detail: str = ""  # smaller, under the text
    tag: str | None = None  # show the text as a tag: "good", "bad", "warn" or "plain"
    bar: float | None = None  # the share of the cell to fill, from 0 to 1


@dataclass(frozen=True)
class Table:
    """The first cell of a row names it. A heading's style applies to its whole column."""

    title: str
    headings: list[Cell]
    rows: list[list[Cell]]


@dataclass(frozen=True)
class Figure:
    title: str
    svg: Markup
