"""Small charts written straight to SVG, in the look of `charts`, for pages that hold hundreds.

Matplotlib spends most of a chart's time on building ticks and measuring text. Here the caller names
the ticks, and the browser clips and aligns. Lengths are in points.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup, escape
from numpy.typing import ArrayLike

from trimnorm.report.charts import FONTS, GRID, INK, LABEL_POINTS, MUTED, as_element

_TICK = 3.5
_MARGIN = 7.0
_TEXT_LINE = 1.4 * LABEL_POINTS
_SWATCH = 18.0  # a legend's sample of a line or an area


class Axis(NamedTuple):
    low: float
    high: float
    ticks: Mapping[float, str]  # those out of range are left out
    title: str = ""
    scale: Callable[[np.ndarray], np.ndarray] = np.positive
    ruled: bool = True  # if y: with tick marks and grid lines

    def share(self, values: ArrayLike) -> np.ndarray:
        """How far along the axis: 0 at `low` and 1 at `high`. What is far outside comes nearer."""
        with np.errstate(divide="ignore"):
            low, high = self.scale(np.array([self.low, self.high], np.float64))
            return np.clip((self.scale(np.asarray(values, np.float64)) - low) / (high - low), -9, 9)

    def labels(self) -> list[tuple[float, str]]:
        """Each tick's share and text."""
        placed = zip(self.share([*self.ticks]).tolist(), self.ticks.values(), strict=True)
        return [(share, text) for share, text in placed if 0 <= share <= 1]


class Plot:
    """An area of `width` by `height` to draw in, with its axes and legend around it."""

    def __init__(self, width: int, height: int, x: Axis, y: Axis) -> None:
        self.width, self.height, self.x, self.y = width, height, x, y
        self._marks: list[Markup] = []
        self._legend: list[tuple[str, dict[str, Any]]] = []

    def line(
        self,
        x: ArrayLike,
        y: ArrayLike,
        colour: str,
        *,
        width: float = 1.0,
        dashes: Any = "solid",
        label: str = "",
    ) -> None:
        """`dashes` is one of `charts.DASHES`."""
        look = {"stroke": colour, "stroke_width": width}
        if dashes != "solid":
            look["stroke_dasharray"] = " ".join(f"{width * length:g}" for length in dashes[1])
        self._draw(x, y, look, label)

    def area(self, x: ArrayLike, y: ArrayLike, colour: str, *, label: str = "") -> None:
        self._draw(x, y, {"fill": colour, "opacity": 0.45}, label)

    def to_svg(self, description: str) -> Markup:
        """The chart as an element of a page; `description` is what a screen reader says."""
        labels = 2 * _TICK + max((_text_width(text) for _, text in self.y.labels()), default=0)
        overhang = max(0, (self._legend_width() - self.width) / 2)
        left = _MARGIN + max(labels + _TEXT_LINE * bool(self.y.title), overhang)
        top = _MARGIN + 1.3 * _TEXT_LINE * bool(self._legend)
        width = left + self.width + overhang + _MARGIN
        height = top + self.height + _TICK + 2 * _TEXT_LINE + _MARGIN
        # Charts of one size share this id, and mean the same by it.
        clip = f"plot-{self.width}-{self.height}"
        svg = _element(
            "svg",
            _element("clipPath", _element("rect", width=self.width, height=self.height), id=clip),
            self._rules(GRID, 0, self.height, 0, self.width),
            _element("g", *self._marks, clip_path=f"url(#{clip})"),
            self._rules(MUTED, self.height, self.height + _TICK, -_TICK, 0),
            _path(f"M0,0V{self.height}H{self.width}", stroke=MUTED, stroke_width=0.8),
            *self._axis_texts(labels),
            *self._legend_entries(),
            width=f"{width:.1f}pt",
            height=f"{height:.1f}pt",
            viewBox=f"{-left:.1f} {-top:.1f} {width:.1f} {height:.1f}",
            fill="none",
            font_family=FONTS,
            font_size=LABEL_POINTS,
        )
        return as_element(svg, description)

    def _draw(self, x: ArrayLike, y: ArrayLike, look: dict[str, Any], label: str) -> None:
        across, down = self.x.share(x) * self.width, (1 - self.y.share(y)) * self.height
        points = " ".join(map("{:.1f},{:.1f}".format, across.tolist(), down.tolist()))
        self._marks.append(_path(f"M{points}", **look))
        if label:
            self._legend.append((label, look))

    def _rules(self, colour: str, top: float, bottom: float, left: float, right: float) -> Markup:
        """A vertical line for each tick of x, and a horizontal one for each of y."""
        lines = [f"M{at * self.width:.1f},{top}V{bottom}" for at, _ in self.x.labels()]
        if self.y.ruled:
            lines += [f"M{left},{(1 - at) * self.height:.1f}H{right}" for at, _ in self.y.labels()]
        return _path("".join(lines), stroke=colour, stroke_width=0.8)

    def _axis_texts(self, labels_width: float) -> list[Markup]:
        below, beside = self.height + _TICK + 0.55 * _TEXT_LINE, -_TICK * (1 + self.y.ruled)
        turned = {"transform": "rotate(-90)"}
        return [
            *(_text(text, at * self.width, below) for at, text in self.x.labels()),
            *(_text(text, beside, (1 - at) * self.height, "end") for at, text in self.y.labels()),
            _text(self.x.title, self.width / 2, below + _TEXT_LINE),
            _text(self.y.title, -self.height / 2, -labels_width - _TEXT_LINE / 2, **turned),
        ]

    def _legend_width(self) -> float:
        return sum(_entry_width(label) for label, _ in self._legend) - _TEXT_LINE

    def _legend_entries(self) -> list[Markup]:
        x, y, entries = (self.width - self._legend_width()) / 2, -0.75 * _TEXT_LINE, []
        for label, look in self._legend:
            shape = f"m0,-3h{_SWATCH}v6h-{_SWATCH}z" if "fill" in look else f"h{_SWATCH}"
            entries.append(_path(f"M{x:.1f},{y:.1f}{shape}", **look))
            entries.append(_text(label, x + _SWATCH + _MARGIN, y, "start", fill=INK))
            x += _entry_width(label)
        return entries


def _entry_width(label: str) -> float:
    return _SWATCH + _MARGIN + _text_width(label) + _TEXT_LINE


def _text_width(text: str) -> float:
    """About that of digits, which are wider than most letters."""
    return 0.63 * LABEL_POINTS * len(text)


def _text(text: str, x: float, y: float, anchor: str = "middle", **look: Any) -> Markup:
    """Centred on y."""
    place = {"x": f"{x:.1f}", "y": f"{y + 0.36 * LABEL_POINTS:.1f}", "text_anchor": anchor}
    return _element("text", text, **place, **{"fill": MUTED, **look})


def _path(steps: str, **look: Any) -> Markup:
    return _element("path", d=steps, **look)


def _element(tag: str, *children: str, **attributes: Any) -> Markup:
    """Plain strings are escaped. An underscore in an attribute's name stands for a hyphen."""
    pairs = (f' {name.replace("_", "-")}="{escape(value)}"' for name, value in attributes.items())
    return Markup(f"<{tag}{''.join(pairs)}>{''.join(map(escape, children))}</{tag}>")
