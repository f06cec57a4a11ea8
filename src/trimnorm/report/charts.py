"""Charts in one style, drawn by matplotlib as inline SVG whose text stays text.

with chart() as axes:
    draw_lines(axes, [Line("control", steps, losses, style=0)])
    svg = to_svg(axes, "Training loss by step")
"""

import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

Keywords = dict[str, Any]  # for one of matplotlib's functions

INK, MUTED, GRID = "#1c2330", "#5b6575", "#e4e7ec"
# Dark enough to serve as label text on white, and distinct under the common colour deficiencies.
COLOURS = (INK, "#0072b2", "#d55e00", "#00855f", "#b0508f", "#a06c00", "#5a4fcf")
DASHES = ("solid", (0, (5, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
FONTS = "'DejaVu Sans', Verdana, sans-serif"
LABEL_POINTS = 9.0

_ELEMENT = Markup('<div class="chart" role="img" aria-label="{}">{}</div>')
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trimnorm",  # the same records give the same bytes
    "text.parse_math": False,  # a "$" in a user's name is a dollar sign
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": LABEL_POINTS,
    "text.color": INK,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Line:
    """A labelled curve, with a band from `low` to `high` if given. NaN leaves a gap."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    style: int = 0  # the argument of `line_style`


@contextmanager
def chart(
    width: float = 6.0, height: float = 3.3, style: Mapping[str, object] | None = None
) -> Iterator[Axes]:
    """Make axes in the project's style, whatever the user's own matplotlib settings are.

    Call `to_svg` or `small_multiples` before leaving the block.

    Args:
        width: Of the figure, in inches.
        height: Of the figure, in inches.
        style: Further `rcParams`.
    """
    settings = {**_STYLE, **(style or {})}
    with matplotlib.style.context(settings, after_reset=True), warnings.catch_warnings():
        # The browser draws the text, with whichever font has the glyph.
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield Figure(figsize=(width, height)).add_subplot()


def to_svg(axes: Axes, description: str) -> Markup:
    """Return the chart as an element of a page. `description` is what a screen reader says."""
    return _ELEMENT.format(description, Markup(_render(axes, crop=True)))


def small_multiples(
    axes: Axes, name: str, panels: Iterable[tuple[str, Sequence[Artist]]]
) -> Iterator[Markup]:
    """Draw many charts that differ only in their data, many times faster than `to_svg` would.

    Ticks and text take nearly all of matplotlib's time. So the axes are drawn once, into the
    first chart, and the later charts refer to that drawing.

    Args:
        axes: With their limits, labels, legend and margins set. They are used up.
        name: An id for the shared drawing, unique within the page.
        panels: For each chart, what a screen reader says, and its artists in data coordinates.

    Yields:
        An element for each chart. They must all go on one page.
    """
    axes.figure.set_gid(name)
    svg = _render(axes, crop=False)
    background = svg[svg.index(">") + 1 : svg.rindex("</svg>")]
    axes.figure.set_gid("data")
    axes.figure.set_frameon(False)
    axes.set_visible(False)
    for description, artists in panels:
        for artist in artists:
            artist.set(transform=axes.transData, clip_box=axes.bbox)
            axes.figure.add_artist(artist)
        opening, data = _render(axes, crop=False).split(">", 1)
        yield _ELEMENT.format(description, Markup(f"{opening}>{background}{data}"))
        background = f'<use href="#{name}"/>'
        for artist in artists:
            artist.remove()


def _render(axes: Axes, *, crop: bool) -> str:
    """Return the figure's <svg> element, cropped to what it shows if asked."""
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", bbox_inches="tight" if crop else None, metadata=no_metadata)
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace("'DejaVu Sans', sans-serif", FONTS)


def line_style(index: int) -> Keywords:
    """Return keywords for `Axes.plot`. Only 0 is black; dash and marker tell 36 lines apart."""
    return {
        "color": COLOURS[1 + (index - 1) % (len(COLOURS) - 1)] if index else INK,
        "linestyle": DASHES[index % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4,
        "linewidth": 1.4,
    }


def log_axis(axes: Axes, which: str = "y") -> None:
    """Make an axis logarithmic with plain numbers; matplotlib's own labels need math text."""
    axis = axes.yaxis if which == "y" else axes.xaxis
    axes.set(**{f"{which}scale": "log"})
    low, high = axis.get_view_interval()
    if high / low < 300:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def shorten(label: str, longest: int = 34) -> str:
    """Cut the middle out of a label that would crowd out its chart."""
    if len(label) <= longest:
        return label
    half = longest // 2
    return f"{label[:half]}…{label[1 - half :]}"


def draw_lines(axes: Axes, lines: Sequence[Line], *, log: bool = False) -> None:
    """Draw the curves, and name each in the right margin. Set any x scale first."""
    ends = []
    for line in lines:
        if finite := [y for y in line.y if math.isfinite(y)]:
            draw_line(axes, line, line_style(line.style))
            ends.append((finite[-1], line))
    if log:
        log_axis(axes)
    axes.autoscale_view()

    ends.sort(key=lambda end: end[0])
    to_height = axes.transScale + axes.transLimits
    wanted = [to_height.transform((axes.get_xlim()[1], y))[1] for y, _ in ends]
    axes_points = axes.bbox.height * 72 / axes.figure.dpi
    heights = spread(wanted, gap=1.25 * LABEL_POINTS / axes_points)
    margin: Keywords = {"transform": axes.transAxes, "clip_on": False}
    for (_, line), start, height in zip(ends, wanted, heights, strict=True):
        style = line_style(line.style)
        axes.plot([1, 1.035], [start, height], color=style["color"], linewidth=0.5, **margin)
        axes.plot([1.035, 1.07, 1.105], [height] * 3, markevery=[1], **style, **margin)
        axes.text(1.12, height, shorten(line.label), color=style["color"], va="center", **margin)


def draw_line(axes: Axes, line: Line, style: Keywords, markers: int = 10) -> Line2D:
    """Draw one curve, which must have a finite point, with its band and up to `markers` markers."""
    drawn = np.flatnonzero(np.isfinite(line.y))
    # Staggered, so that lines which run together do not hide each other's markers.
    every = math.ceil(drawn.size / markers)
    (curve,) = axes.plot(
        line.x, line.y, markevery=list(drawn[line.style % every :: every]), **style
    )
    if line.low is not None and line.high is not None:
        colour = style["color"]
        axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.13, linewidth=0)
        if drawn.size == 1:  # a band without width
            axes.vlines(line.x, line.low, line.high, color=colour, alpha=0.25, linewidth=6)
    return curve


def spread(wanted: Sequence[float], gap: float) -> list[float]:
    """Move ascending heights at least `gap` apart, staying in [0, 1] if there is room."""
    heights: list[float] = []
    for height in wanted:
        heights.append(max(height, heights[-1] + gap if heights else 0.0))
    ceiling = max(1.0, gap * (len(heights) - 1))
    for index in reversed(range(len(heights))):
        heights[index] = min(heights[index], ceiling)
        ceiling = heights[index] - gap
    return heights
