import pytest
import torch
from torch import nn

from tests.surgery.models import images, small_cnn
from trimnorm import FilteredBatchNorm1d, add_guard, backend
from trimnorm.surgery import convert, revert, status


def test_dropped_is_the_share_left_out_since_the_last_reset():
    layer = convert(nn.BatchNorm1d(1))
    clean = torch.arange(1.0, 21)[:, None]
    with backend("reference"):
        layer(torch.cat([clean[:19], torch.tensor([[1000.0]])]))
        layer(clean)
    [found] = status(layer, reset=True)
    assert (found.filtering, found.steps, found.backend) == (True, 2, "reference")
    assert found.dropped == pytest.approx(1 / 40)
    assert status(layer)[0].steps == 0


def test_norms_that_a_trainer_keeps_in_eval_mode_never_filtered():
    model = convert(small_cnn())
    model[4].eval()
    model(images()).sum().backward()
    first, second = status(model)
    assert first.filtering
    assert (second.name, second.filtering, second.steps) == ("4", False, 0)
    assert second.note == "never filtered: in eval mode"


@pytest.mark.parametrize(("floor", "collapsed"), [(0, 1), (0.01, 0)])
def test_collapsed_variance_asks_for_the_floor_until_it_is_set(floor, collapsed):
    x = torch.randn(100, 2)
    x[:, 1] = torch.tensor([0.01, -0.01]).repeat(50)
    x[0, 1] = 300
    layer = convert(nn.BatchNorm1d(2), variance_floor=floor)
    layer(x)
    assert status(layer)[0].collapsed == collapsed
    assert ("variance_floor" in str(status(layer))) == collapsed


def test_guard_from_add_guard_is_reported_before_and_after_revert():
    model, x = nn.Sequential(FilteredBatchNorm1d(3, activation="relu")), torch.randn(256, 3)
    add_guard(model, [x])
    x[0, 0] = torch.nan
    expected = model.eval()(x)
    torch.testing.assert_close(revert(model)(x), expected)
    [guard] = status(model).guards
    assert (guard.samples, guard.not_finite) == (512, 2)
    assert str(guard) in str(status(model))


def test_printout_has_a_row_for_every_norm():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    convert(convert(model, layers="0", variance_floor=0), layers="1", threshold=None)
    with backend("reference"):
        model(torch.tensor([*range(1, 20), 1000.0])[:, None])
    assert str(status(model)).splitlines() == [
        "layer  filtering  steps  dropped  collapsed  backend",
        "0      yes            1   5.000%     100.0%  reference  "
        "kept variance collapsed: try variance_floor=0.01",
        "1      no             1   0.000%       0.0%  reference  threshold is None",
        "2      no             0        -          -  -          not converted: BatchNorm1d",
        "Filtering: 1 of 3 norm layers.",
    ]
    assert "no batch norm" in str(status(nn.Linear(1, 1)))
