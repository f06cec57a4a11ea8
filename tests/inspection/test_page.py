import re

import pytest
import torch
from torch import nn

from tests.inspection.helpers import gaussian_batches, planted_batches
from trimnorm.inspection import inspect, watch
from trimnorm.inspection.reporting.page import render_inspection

AWKWARD = '<b>"$x$ & [red]\x1b[2J'


@pytest.fixture(scope="module")
def found():
    model = nn.Sequential(nn.Hardtanh(-30, 30), nn.BatchNorm2d(3), nn.Hardtanh())
    model.add_module(AWKWARD, nn.BatchNorm2d(3))
    return inspect(model, planted_batches(), ids=[f"{AWKWARD}{index}" for index in range(24)])


@pytest.fixture(scope="module")
def page(found):
    return render_inspection(found.to_dict())


def test_the_page_opens_with_findings_and_has_two_charts_a_layer(page):
    assert page.index("Outliers dominate") < page.index("<table") < page.index("<svg")
    assert page.count("<svg") == 4


def test_layers_share_one_drawing_of_their_axes(page):
    shared = re.findall(r'<use href="#(.*?)"/>', page)
    assert len(shared) == 2
    assert all(page.count(f'<g id="{name}">') == 1 for name in shared)
    assert page.count(">density</text>") == 1


def test_the_page_is_self_contained(page):
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )


def test_the_place_of_the_outlier_is_marked(page):
    assert '<i style="top:68.8%;left:18.8%">' in page  # the centre of (5, 1) in 8 × 8


def test_rows_carry_their_rank_by_each_column(page):
    assert re.findall(r"--r0:(\d);--r1:\d;--r2:(\d)", page) == [("0", "0"), ("1", "1")]


def test_names_stay_text(found, page):
    assert '<b>"' not in page
    assert "&lt;b&gt;&#34;$x$ &amp; [red]" in page
    assert '<b>"$x$ & [red]?[2J13' in " ".join(str(found).split())


def test_spikes_are_drawn_on_a_time_axis():
    model, batches = nn.BatchNorm2d(3), gaussian_batches(9)
    batches[6] *= 100
    batches[8][0, 0, 0, 0] = torch.inf
    with watch(model) as watcher:
        for x in batches:
            model(x).square().sum().backward()
    page = render_inspection(watcher.result().to_dict())
    assert "Spike at step 6" in page
    assert "Spike at step 8" in page
    assert page.count('aria-label="Largest activation by step"') == 3


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (nn.Embedding(5, 3), torch.arange(5)[None]),
        (nn.BatchNorm1d(3), torch.zeros(20, 3)),
        (nn.BatchNorm1d(3), torch.full((20, 3), torch.nan)),
    ],
)
def test_a_layer_with_nothing_to_measure_still_gets_a_page(model, batch):
    found = inspect(model, [batch], layers="*")
    assert render_inspection(found.to_dict()).count("<svg") == 2
    assert "1 layer in eval mode" in str(found)
