import itertools
import math
import re

import pytest

from trimnorm.report.charts import Line, chart, draw_lines, line_style, spread, to_svg


def drawn(lines, **options):
    with chart() as axes:
        draw_lines(axes, lines, **options)
        return to_svg(axes, 'A "chart"')


def test_lines_differ_without_colour():
    styles = [line_style(index) for index in range(36)]
    assert len({(style["linestyle"], style["marker"]) for style in styles}) == 36


def test_labels_of_equal_lines_do_not_overlap():
    svg = drawn([Line(f"arm{index}", [0, 1], [0, 1], style=index) for index in range(10)])
    heights = sorted(float(y) for y in re.findall(r' y="([\d.]+)"[^>]*>arm\d<', svg))
    assert len(heights) == 10
    assert all(lower - upper >= 9 for upper, lower in itertools.pairwise(heights))


def test_labels_with_room_stay_where_they_are():
    assert spread([0.1, 0.5, 0.9], gap=0.1) == [0.1, 0.5, 0.9]
    assert spread([0.1, 1.0, 1.0], gap=0.1) == pytest.approx([0.1, 0.9, 1.0])


def test_a_logarithmic_axis_has_plain_numbers():
    svg = drawn([Line("loss", [0, 1], [100, 0.01])], log=True)
    assert ">0.1</text>" in svg
    assert "$" not in svg


def test_a_line_without_values_gets_no_label():
    assert "empty" not in drawn([Line("empty", [0], [math.nan]), Line("full", [0], [1])])


def test_the_same_lines_give_the_same_escaped_text():
    lines = [Line("<b>", [0, 1], [0, 1], [0, 0], [1, 2])]
    svg = drawn(lines)
    assert svg == drawn(lines)
    assert "&lt;b&gt;" in svg
    assert 'aria-label="A &#34;chart&#34;"' in svg
