import math
import re
from xml.etree import ElementTree

import numpy as np

from trimnorm.report.plot import Axis, Plot


def plot():
    across = Axis(-2, 2, {-3: "out", 0: "zero", 1: "one"}, "z")
    return Plot(200, 100, across, Axis(0.01, 100, {1: "unit"}, "density", np.log))


def test_points_and_ticks_lie_where_their_axes_say():
    drawn = plot()
    drawn.line([-2, 1, 2], [0.01, 10, 100], "red")
    tree = ElementTree.fromstring(drawn.to_svg("A chart"))
    assert tree.find(".//g/path").get("d") == "M0.0,100.0 150.0,25.0 200.0,0.0"
    texts = {text.text: text.get("x") for text in tree.iter("text")}
    assert (texts["zero"], texts["one"]) == ("100.0", "150.0")
    assert "out" not in texts


def test_zero_on_a_log_axis_and_infinity_are_drawn_outside():
    drawn = plot()
    drawn.area([-math.inf, math.inf], [0, 0], "red")
    path = ElementTree.fromstring(drawn.to_svg("A chart")).find(".//g/path").get("d")
    left, bottom, right, _ = map(float, re.findall(r"-?[\d.]+", path))
    assert left < 0 < 200 < right
    assert bottom > 100


def test_labels_stay_text():
    drawn = plot()
    drawn.line([0, 1], [1, 1], "red", label='<b>"&')
    tree = ElementTree.fromstring(drawn.to_svg('<i>"'))
    assert tree.get("aria-label") == '<i>"'
    assert '<b>"&' in [text.text for text in tree.iter("text")]
