import pytest
import torch

from trimnorm.formats import get_format, round_to
from trimnorm.simulation.recipes import Rounding
from trimnorm.simulation.scales import Histogram, best_shares

every_kind = pytest.mark.parametrize("name", ["int8", "int4", "float8_e4m3fn", "float4_e2m1fn"])


def error(x, name, clip):
    scale = clip / get_format(name).largest
    return (round_to(x / scale, name, saturate=True) * scale - x).square().sum(-1)


def best_clip(histogram, name):
    return histogram.range_for(Rounding(get_format(name), "best"))[1]


def least_error(x, name):
    peak = x.abs().amax(-1, keepdim=True)
    return torch.stack([error(x, name, peak * 2**k) for k in torch.arange(-4, 1, 0.02)]).amin(0)


@every_kind
def test_the_histogram_finds_the_scale_that_a_search_of_the_values_does(name):
    x, sizes = torch.distributions.StudentT(5.0).sample((20_000,)), Histogram()
    for part in x.split(3000):
        sizes.add(part)
    assert sizes.peak == x.abs().max()
    assert error(x, name, best_clip(sizes, name)) <= 1.03 * least_error(x, name)


@every_kind
def test_a_weights_rows_never_round_worse_than_by_their_largest_value(name):
    rows = torch.randn(16, 512) * torch.logspace(-8, 8, 16)[:, None]
    peaks = rows.abs().amax(1, keepdim=True)
    found = error(rows, name, peaks * best_shares(rows, get_format(name))[:, None])
    assert (found <= 1.001 * error(rows, name, peaks)).all()
    assert (found / least_error(rows, name)).mean() < 1.1


def test_one_outlier_does_not_waste_the_range():
    x, sizes = torch.randn(100_000), Histogram()
    x[0] = 100
    sizes.add(x)
    assert best_clip(sizes, "int4") < 4


def test_the_histogram_does_not_grow_with_the_count():
    x, sizes = torch.randn(1000), Histogram()
    sizes.add(x)
    bins = len(sizes.bins)
    sizes.add(x.repeat(50))
    assert (len(sizes.bins), sizes.counts.sum()) == (bins, 51_000)
