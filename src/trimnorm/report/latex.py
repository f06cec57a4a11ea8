"""A table as LaTeX that needs only booktabs, and compiles with any engine and font encoding."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from trimnorm.common.names import composed
from trimnorm.common.tables import Cell, Table, printable

# Widths are in letters. A line of 6.5 inches holds about this many in \small.
_LINE = 102
_PADDING = 2
_LONGEST_CELL = 30  # a longer text is broken into lines
_SHORTEST_HEADING = 12

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_MATH = {"−": "-", "±": r"\pm", "×": r"\times", "≈": r"\approx", "·": r"\cdot", "µ": r"\mu"}
_MATH |= {"≤": r"\leq", "≥": r"\geq", "→": r"\rightarrow", "∞": r"\infty"}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_FOREIGN = r"\trimnormletter"
_FOREIGN_DEFINITION = [
    "% pdfLaTeX lacks some of this table's letters, and shows their codes instead.",
    rf"\providecommand{{{_FOREIGN}}}[2]{{\ifdefined\Umathchar#1\else[U+#2]\allowbreak\fi}}%",
]


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return "\\" + (name.capitalize() if letter.isupper() else name.lower())


_SPELLINGS = {
    **{sign: f"\\{sign}" for sign in "_%&#{}"},
    "$": r"$\$$",  # the text fonts' own is a bitmap in a basic installation
    # After a row's end, LaTeX would take these for an option.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    **{sign: f"${command}$" for sign, command in _MATH.items()},
    **{letter: f"${_greek(letter)}$" for letter in _GREEK},
    **{letter: letter for letter in "ßæÆœŒøØłŁı…"},
    **{raised: rf"\textsuperscript{{{digit}}}" for digit, raised in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "“": r"\textquotedblleft{}",
    "”": r"\textquotedblright{}",
    "‘": r"\textquoteleft{}",
    "’": r"\textquoteright{}",
}


def escape(text: str) -> str:
    spelt = "".join(map(_spelling, printable(composed(text))))
    return re.sub(r"([-',])(?=\1)", r"\1{}", spelt)  # two in a row would join into another sign


def latex_table(table: Table, comments: Sequence[str] = ()) -> str:
    """Bare `tabular`s, for the author's own float. Columns that do not fit go into another."""
    parts = ["\n".join(_tabular(table, columns)) for columns in _blocks(table)]
    body = "\n\\par\\vspace{1ex}\n".join(parts)
    lines = [f"% {escape(comment)}" for comment in comments]
    lines += _FOREIGN_DEFINITION * (_FOREIGN in "".join([*lines, body]))
    lines += [r"\begingroup\small\setlength{\tabcolsep}{4pt}%", f"{body}%", r"\endgroup"]
    return "\n".join(lines) + "\n"


def _spelling(letter: str) -> str:
    if letter in _SPELLINGS or letter.isascii():
        return _SPELLINGS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"{_FOREIGN}{{{letter}}}{{{ord(letter):04X}}}"


def _length(text: str) -> int:
    return len(text) + len("[U+0000") * escape(text).count(_FOREIGN)


def _longest(table: Table, column: int) -> int:
    """The most letters in one line of a cell."""
    return _LONGEST_CELL * (2 if column and len(table.headings) == 2 else 1)


def _heading_lines(table: Table, column: int) -> list[str]:
    width = max(_SHORTEST_HEADING, _cells_width(table, column))
    words = printable(table.headings[column].text)
    lines = textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False)
    return [piece for line in lines for piece in textwrap.wrap(line, _longest(table, column))]


def _cells_width(table: Table, column: int) -> int:
    cells = (row[column] for row in table.rows)
    widest = max((max(_length(cell.text), len(cell.detail) * 4 // 5) for cell in cells), default=0)
    return min(widest, _longest(table, column))


def _blocks(table: Table) -> list[list[int]]:
    """The columns of each tabular. Each starts with the one that names the rows."""
    widths = [
        _PADDING + max([_cells_width(table, column), *map(_length, _heading_lines(table, column))])
        for column in range(len(table.headings))
    ]
    blocks = [[0]]
    for column in range(1, len(widths)):
        if len(blocks[-1]) > 1 and sum(widths[each] for each in (*blocks[-1], column)) > _LINE:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def _tabular(table: Table, columns: list[int]) -> Iterator[str]:
    sides = ["r" if "num" in table.headings[column].style else "l" for column in columns]
    yield rf"\begin{{tabular}}{{{''.join(sides)}}}"
    yield r"\toprule"
    headings = [_heading_lines(table, column) for column in columns]
    for line in range(-max(map(len, headings)), 0):
        yield _row([escape(lines[line]) if -line <= len(lines) else "" for lines in headings])
    yield r"\midrule"
    for row in table.rows:
        cells = [(row[column], _longest(table, column)) for column in columns]
        yield _row([_main(cell, longest) for cell, longest in cells])
        if any(cell.detail for cell, _ in cells):
            details = (_fitted(cell.detail, longest) for cell, longest in cells)
            yield _row([detail and rf"{{\scriptsize {detail}}}" for detail in details])
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _main(cell: Cell, longest: int) -> str:
    text = _fitted(cell.text, longest)
    return rf"\textbf{{\boldmath {text}}}" if "best" in cell.style else text


def _fitted(text: str, longest: int) -> str:
    if _length(text) <= longest:
        return escape(text)
    # Names and paths have few spaces to break at.
    pieces = re.findall(r"[^ _/-]{1,24}[ _/-]*|[ _/-]+", composed(text))
    broken = r"\allowbreak{}".join(map(escape, pieces))
    return rf"\parbox[t]{{{longest / 2:g}em}}{{\raggedright {broken}\strut}}"
