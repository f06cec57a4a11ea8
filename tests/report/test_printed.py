import itertools
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from tests.report.texts import AWKWARD
from trimnorm.report.charts import Line
from trimnorm.report.drawings import Interval, IntervalChart, LineChart
from trimnorm.report.printed import printed

LABELS = [*AWKWARD, "W" * 300, "a long label " * 6, "b", "c", "d\x00"]
LINES = LineChart(
    ("lines",),
    "Lines",
    [Line(label, [1, 2], [1, 2 + n], style=18 * n) for n, label in enumerate(LABELS)],
    "a metric with a name that is far too long for one line",
    "epoch",
    lambda axes: None,
)
ROWS = [Interval(label, 1, (-1, 3), [0, 2], n) for n, label in enumerate(LABELS)]
INTERVALS = IntervalChart(
    ("rows",), "", "Rows", ROWS, "a metric minus the control's (left is better)"
)


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: figures.append(a[0]) or save(*a, **k))
    return figures


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chart", [LINES, INTERVALS])
def test_a_pdf_is_a_column_wide_and_holds_its_labels_apart_in_an_embedded_font(chart, drawn):
    pdf = printed(chart, "pdf", "a test")
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.3 * 72)
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf

    (figure,) = drawn
    (axes,) = figure.axes
    figure.draw_without_rendering()
    assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} == {7, 8}
    labels = figure.legends[0].get_texts() if figure.legends else axes.get_yticklabels()
    assert labels[0].get_text().startswith("_lead $x^2$")
    assert labels[3].get_text().startswith("[U+56F3] Привет")
    texts = *labels, axes.xaxis.label, *[axes.yaxis.label] * bool(axes.get_ylabel())
    boxes = [axes.bbox, *(text.get_window_extent() for text in texts)]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.corners())
    assert axes.bbox.width > 1.7 * figure.dpi


def test_ticks_that_would_collide_lose_their_labels(drawn):
    ticks = [1, 1.01, 1.02, 1.5, 2]
    crowded = replace(LINES, lines=LINES.lines[:1], x_axis=lambda axes: axes.set_xticks(ticks))
    printed(crowded, "svg", "a test")
    assert [label.get_text() for label in drawn[0].axes[0].get_xticklabels()] == [
        "1.00",
        "1.50",
        "2.00",
    ]


def test_lines_differ_by_marker_alone_and_an_svg_keeps_its_text(drawn):
    svg = printed(LINES, "svg", "a test")
    looks = {
        (one.get_marker(), one.get_markerfacecolor() == "white") for one in drawn[0].axes[0].lines
    }
    assert len(looks) == len(LABELS)
    tree = ElementTree.fromstring(svg)
    assert tree.get("width") == "237.6pt"
    assert {*AWKWARD[:3]} <= {text.text for text in tree.findall(".//{*}text")}
