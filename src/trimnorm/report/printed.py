"""A chart as a file for a paper: one column wide, and readable in grey.

The file has the column's width exactly, so its text keeps its size. It grows downwards to hold the
labels, and has no title, which belongs in the paper's caption.
"""

import io
import math
import re
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.textpath import text_to_path

from trimnorm.common.tables import printable
from trimnorm.report import charts
from trimnorm.report.drawings import Chart, LineChart

FORMATS = ("pdf", "svg")
WIDTH = 3.3  # inches, as are the next four
_HEIGHT = 2.15  # of a chart of lines, without its legend
_LEGEND_WIDTH = WIDTH - 0.6  # that is left for text
_HALF_LEGEND_WIDTH = WIDTH / 2 - 0.55
_ROW_LABEL_WIDTH = 1.25
_LARGE, _SMALL = 8, 7  # points
_LINE = 1.25 * _SMALL / 72
_LONGEST_LABEL = 90
_FONT = FontProperties(family=["DejaVu Sans"], style="normal", weight="normal")
_STYLE = {
    "pdf.fonttype": 42,  # TrueType; publishers refuse the default, Type 3
    "font.size": _SMALL,
    "axes.labelsize": _LARGE,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "grid.linewidth": 0.5,
    "lines.markeredgewidth": 0.7,
    "figure.constrained_layout.use": True,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), "black"),
}


def printed(chart: Chart, suffix: str, creator: str) -> bytes:
    """Draw a chart for print. The same chart always gives the same bytes.

    Args:
        chart: What to draw.
        suffix: One of `FORMATS`.
        creator: For the file's metadata.

    Returns:
        The file's contents.
    """
    with charts.chart(WIDTH, _HEIGHT, _STYLE) as axes:
        figure = axes.figure
        assert isinstance(figure, Figure)
        labels = _LabelFitter(embedded=suffix == "pdf")
        if isinstance(chart, LineChart):
            height = _draw_lines(chart, axes, labels)
        else:
            names = [labels.wrapped(row.label, _ROW_LABEL_WIDTH) for row in chart.rows]
            lines = chart.draw(axes, names, size=0.7)
            axes.locator_params(axis="x", nbins=4)
            taken = max(_width(line, _SMALL) for name in names for line in name.split("\n"))
            title = labels.wrapped(chart.x_title, WIDTH - taken - 0.25, _LARGE)
            axes.set_xlabel(title)
            height = 0.55 + 0.14 * title.count("\n") + _LINE * lines
        figure.set_size_inches(WIDTH, height)
        figure.draw_without_rendering()

        # Hide each label of the x axis that would run into the one before it.
        gap, end = 0.4 * _SMALL * figure.dpi / 72, -math.inf
        low, high = axes.get_xlim()
        for label in axes.get_xticklabels():
            if low <= label.get_position()[0] <= high:
                box = label.get_window_extent()
                # Slanted labels end at their ticks, and need only the room of a line between them.
                start = box.x1 - 3.5 * gap if label.get_rotation() else box.x0
                label.set_visible(start > end + gap)
                end = box.x1 if label.get_visible() else end

        date = "CreationDate" if suffix == "pdf" else "Date"
        metadata = {"Creator": creator, "Title": printable(chart.description), date: None}
        file = io.BytesIO()
        figure.savefig(file, format=suffix, metadata=metadata)
    if suffix == "svg":
        return file.getvalue().replace(b"'DejaVu Sans', sans-serif", charts.FONTS.encode())
    return file.getvalue()


class _Wrapper(textwrap.TextWrapper):
    wordsep_re = re.compile(r"(\s+|(?<==))")  # also after an =, rather than within its value


class _LabelFitter:
    """Fits users' labels to a width, in letters that the file can show."""

    def __init__(self, embedded: bool) -> None:
        # Where the font is not embedded, the viewer draws each letter in any font that has it.
        self._letters = get_font(findfont(_FONT)).get_charmap() if embedded else None

    def legible(self, text: str) -> str:
        """Write letters that the font lacks as codes; empty boxes would make names look alike."""
        return "".join(
            x if self._letters is None or ord(x) in self._letters else f"[U+{ord(x):04X}]"
            for x in printable(text)
        )

    def wrapped(self, text: str, width: float, size: float = _SMALL) -> str:
        """Break text of `size` points into lines of at most `width` inches."""
        text = charts.shorten(self.legible(text), _LONGEST_LABEL)
        lines, letters = [text], len(text)
        while letters > 1 and (widest := max(_width(line, size) for line in lines)) > width:
            longest = max(map(len, lines))
            letters = max(1, min(longest - 1, math.ceil(longest * width / widest)))
            lines = _Wrapper(letters).wrap(text) or [""]
        return "\n".join(lines)


def _draw_lines(chart: LineChart, axes: Axes, text: _LabelFitter) -> float:
    """Draw the curves with a legend below them, and return the figure's height in inches."""
    chart.x_axis(axes)
    ticks = [label.get_text() for label in axes.get_xticklabels()]
    if (legible := list(map(text.legible, ticks))) != ticks:
        axes.set_xticks(axes.get_xticks(), legible)
    lines = [line for line in chart.lines if any(map(math.isfinite, line.y))]
    # No two lines share a marker, filled or hollow, since a line of one point shows no dashes.
    shapes, taken, curves = len(charts.MARKERS), set[int](), []
    for line in lines:
        choices = range(line.style, line.style + 2 * shapes)
        index = next((one for one in choices if one % (2 * shapes) not in taken), line.style)
        taken.add(index % (2 * shapes))
        style = charts.line_style(index) | {"linewidth": 1.0, "markersize": 3.8}
        if (index % shapes + index // shapes) % 2:
            style["markerfacecolor"] = "white"
        curves.append(charts.draw_line(axes, line, style, len(line.x) if len(line.x) <= 12 else 6))
    if chart.log:
        charts.log_axis(axes)
    axes.set_xlabel(text.wrapped(chart.x_title, WIDTH - 0.8, _LARGE))
    y_title = chart.y_title + ", log scale" * chart.log
    axes.set_ylabel(text.wrapped(y_title, _HEIGHT - 0.55, _LARGE))

    labels = [text.wrapped(line.label, _LEGEND_WIDTH) for line in lines]
    short = all(_width(text.legible(line.label), _SMALL) <= _HALF_LEGEND_WIDTH for line in lines)
    # The labels go in afterwards, since matplotlib may skip one that starts with an underscore.
    legend = axes.figure.legend(
        curves,
        ["label"] * len(curves),
        loc="outside lower center",
        ncols=2 if short else 1,
        handlelength=3.4,
        columnspacing=1.2,
        labelspacing=0.35,
        borderpad=0,
    )
    for entry, label in zip(legend.get_texts(), labels, strict=True):
        entry.set_text(label)
    below = (part.get_tightbbox() for part in (legend, axes.xaxis))
    return _HEIGHT - 0.3 + sum(box.height for box in below if box) / axes.figure.dpi


def _width(line: str, size: float) -> float:
    """Measure a line of text at `size` points, in inches."""
    font = _FONT.copy()
    font.set_size(size)
    return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] / 72
