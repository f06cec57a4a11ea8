"""A table as LaTeX that needs only booktabs, and compiles with any engine and font encoding."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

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
    """Return the command for a Greek letter."""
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
    """Spell text so that LaTeX prints it as it is, and runs none of it."""
    spelt = ""
    for letter in printable(unicodedata.normalize("NFC", text)):
        base, *marks = list(unicodedata.normalize("NFD", letter))
        if letter in _SPELLINGS or letter.isascii():
            spelt += _SPELLINGS.get(letter, letter)
        elif base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
            spelt += f"\\{_ACCENTS[marks[0]]}{{{base}}}"
        else:
            spelt += f"{_FOREIGN}{{{letter}}}{{{ord(letter):04X}}}"
    return re.sub(r"([-',])(?=\1)", r"\1{}", spelt)  # two in a row would join into another sign


def latex_table(table: Table, comments: Sequence[str] = ()) -> str:
    """Write a table as bare `tabular`s, for the author to put into a float.

    Columns that do not fit the line go into a further `tabular`, which repeats the rows' names.

    Args:
        table: Its title is left to the author's caption.
        comments: Lines for the top of the file.
    """
    columns, widths = [], []
    for number, heading in enumerate(table.headings):
        longest = _LONGEST_CELL * (2 if number and len(table.headings) == 2 else 1)
        cells = [row[number] for row in table.rows]
        lengths = (max(_length(cell.text), len(cell.detail) * 4 // 5) for cell in cells)
        width = min(max(lengths, default=0), longest)
        words, room = printable(heading.text), max(_SHORTEST_HEADING, width)
        lines = textwrap.wrap(words, room, break_long_words=False, break_on_hyphens=False)
        lines = [piece for line in lines for piece in textwrap.wrap(line, longest)]
        columns.append(_Column("r" if "num" in heading.style else "l", lines, cells, longest))
        widths.append(_PADDING + max([width, *map(_length, lines)]))

    blocks = [[0]]
    for number in range(1, len(columns)):
        if len(blocks[-1]) > 1 and sum(widths[each] for each in (*blocks[-1], number)) > _LINE:
            blocks.append([0])
        blocks[-1].append(number)
    tabulars = (_tabular([columns[number] for number in block]) for block in blocks)
    body = "\n\\par\\vspace{1ex}\n".join(tabulars)

    lines = [f"% {escape(comment)}" for comment in comments]
    lines += _FOREIGN_DEFINITION * (_FOREIGN in "".join([*lines, body]))
    lines += [r"\begingroup\small\setlength{\tabcolsep}{4pt}%", f"{body}%", r"\endgroup"]
    return "\n".join(lines) + "\n"


class _Column(NamedTuple):
    side: str  # "l" or "r"
    heading: list[str]  # its lines
    cells: list[Cell]
    longest: int  # letters in one line of a cell


def _tabular(columns: Sequence[_Column]) -> str:
    """Write one `tabular`. A cell's detail goes into a row of small type below it."""

    def row(texts: Iterable[str]) -> str:
        return " & ".join(texts) + r" \\"

    lines = [rf"\begin{{tabular}}{{{''.join(column.side for column in columns)}}}", r"\toprule"]
    headings = [column.heading for column in columns]
    for line in range(-max(map(len, headings)), 0):  # counted from the last, so that they end level
        lines.append(row(escape(each[line]) if -line <= len(each) else "" for each in headings))
    lines.append(r"\midrule")
    for cells in zip(*(column.cells for column in columns), strict=True):
        texts, details = [], []
        for cell, column in zip(cells, columns, strict=True):
            text, detail = _fitted(cell.text, column.longest), _fitted(cell.detail, column.longest)
            texts.append(rf"\textbf{{\boldmath {text}}}" if "best" in cell.style else text)
            details.append(detail and rf"{{\scriptsize {detail}}}")
        lines += [row(texts), row(details)] if any(details) else [row(texts)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _length(text: str) -> int:
    """Count the letters that `text` takes in print, where a foreign one shows as its code."""
    return len(text) + len("[U+0000") * escape(text).count(_FOREIGN)


def _fitted(text: str, longest: int) -> str:
    """Escape text, and put it into a box of several lines if it has over `longest` letters."""
    if _length(text) <= longest:
        return escape(text)
    # Names and paths have few spaces to break at.
    pieces = re.findall(r"[^ _/-]{1,24}[ _/-]*|[ _/-]+", unicodedata.normalize("NFC", text))
    broken = r"\allowbreak{}".join(map(escape, pieces))
    return rf"\parbox[t]{{{longest / 2:g}em}}{{\raggedright {broken}\strut}}"
