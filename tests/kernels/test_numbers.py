"""Values that broke other norm layers."""

import math

import pytest
import torch

from tests.kernels import oracle
from tests.kernels.harness import DENSE, assert_close, with_tails

pytestmark = pytest.mark.parametrize("layout", DENSE)
PLACES = [(0, 0, 0), (3, 2, 5), (-1, -1, -1)]  # a kernel may take its shift from the first value
NO_FLOOR = {"variance_floor": 0.0}  # beside a huge outlier the floor would hide the kept variance


def two_channels(values):
    values = torch.as_tensor(values, dtype=torch.float32)
    return torch.stack([values, values.flip(0)]).view(1, 2, -1, 1).contiguous()


@pytest.mark.parametrize(("centre", "spread"), [(1e4, 1e-2), (-1e6, 1.0), (3e12, 1e7)])
def test_large_mean_with_small_spread(on, layout, centre, spread):
    on.check(centre + spread * torch.randn(16, 3, 8, 8), layout=layout)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("outlier", [1e4, 1e8, -1e8, 1e15])
def test_huge_outlier_leaves_the_other_outputs_alone(on, layout, outlier, place):
    x = torch.randn(8, 2, 8, 8)
    x[place[0], 1, place[1], place[2]] = outlier
    on.check(x, layout=layout, **NO_FLOOR)


@pytest.mark.parametrize("settings", [{"threshold": None}, {"variance_floor": 0.5}], ids=str)
def test_gradients_where_one_over_the_variance_underflows(on, layout, settings):
    x = torch.randn(8, 2, 8, 8)
    x[2, :, 1, 1] = 1e30
    grad = torch.randn(x.shape)
    want = oracle.formula(x, None, None, None, grad, **settings).grads["x"]
    assert_close(
        on.run(x, grad, layout=layout, **settings).grads["x"], want, 1e-5, want.abs().max()
    )


def test_huge_values_that_cancel_in_the_mean(on, layout):
    x = torch.randn(8, 2, 8, 8)
    x[2, :, 1, 1], x[2, :, 1, 2] = 1e25, -1e25
    on.check(x, layout=layout, **NO_FLOOR)


def test_kept_values_that_start_with_a_hidden_outlier(on, layout):
    x = torch.randn(16, 2, 32, 32)
    x[0, :, 0, 0], x[5, :, 1, 1] = 3e3, 1e8
    on.check(x, layout=layout, **NO_FLOOR)


@pytest.mark.parametrize("threshold", [4.0, None])
@pytest.mark.parametrize("outlier", [1e20, -3e38])
def test_overflowing_square_leaves_running_statistics_finite(on, layout, outlier, threshold):
    x = torch.randn(8, 2, 8, 8)
    x[2, 0, 1, 1] = outlier
    got = on.run(x, layout=layout, threshold=threshold)
    assert got.layer.running_mean.isfinite().all()
    assert got.layer.running_var.isfinite().all()
    assert_close(got.y[:, 1], oracle.formula(x, threshold=threshold).y[:, 1], 1e-5)


@pytest.mark.parametrize(("dtype", "centre"), [(torch.float16, 300), (torch.bfloat16, 20)])
def test_half_precision_sums_neither_overflow_nor_stall(on, layout, dtype, centre):
    got = on.check((centre + torch.randn(10, 2, 100, 100)).to(dtype), layout=layout)
    assert got.layer.running_var.dtype == torch.float32


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_input_with_float32_parameters(on, layout, dtype, autocast):
    with torch.autocast(on.device, dtype, enabled=autocast):
        got = on.check(with_tails(6, 3, 5, 5).to(dtype), layout=layout)
    assert got.grads["x"].dtype == dtype
    assert got.layer.running_mean.dtype == got.grads["weight"].dtype == torch.float32


@pytest.mark.parametrize("place", PLACES[:2])
@pytest.mark.parametrize("threshold", [4.0, None])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_non_finite_value_spoils_only_its_channel_and_step(on, layout, bad, threshold, place):
    x = with_tails(8, 3, 4, 6)
    keywords = {"layout": layout, "threshold": threshold, "activation": "relu"}
    clean = on.run(x, **keywords)
    x[place[0], 1, place[1], place[2]] = bad
    got = on.run(x, **keywords)
    others = [0, 2]
    assert got.y[:, 1].isnan().any(), "a gradient scaler has to see the overflow"
    assert_close(got.y[:, others], clean.y[:, others], 1e-6)
    assert_close(got.grads["x"][:, others], clean.grads["x"][:, others].cpu(), 1e-6)
    assert (got.layer.running_mean[1], got.layer.running_var[1]) == (0, 1)
    assert_close(got.layer.running_var[others], clean.layer.running_var[others].cpu(), 1e-6)
    assert got.layer.num_batches_tracked == 1


def test_variance_too_large_for_a_half_buffer_is_not_stored(on, layout):
    x = (torch.randn(8, 2, 4, 4) * torch.tensor([1, 5000]).view(2, 1, 1)).half()
    layer = on.run(x, layout=layout, dtype=torch.float16).layer
    assert layer.running_var[0] != 1
    assert (layer.running_mean[1], layer.running_var[1]) == (0, 1)


@pytest.mark.parametrize("value", [0.0, 0.1, -12345.678, 1e18])
def test_constant_channel_gives_the_target_mean(on, layout, value):
    x = torch.full((5, 2, 3, 7), value)
    got = on.run(x, torch.randn_like(x), layout=layout, target_mean=0.5, target_std=2.0)
    assert_close(got.y, torch.full_like(x, 0.5), 1e-6)
    assert all(gradient.isfinite().all() for gradient in got.grads.values())


@pytest.mark.parametrize("floor", [0.0, 0.01])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("base", [0.0, 7.0])
def test_kept_values_without_spread_fall_back_to_all(on, layout, base, dtype, floor):
    x = two_channels([base] * 99 + [300]).to(dtype)
    assert on.run(x, layout=layout, variance_floor=floor).y.max() == pytest.approx(9.95, abs=0.01)
    on.check(x, layout=layout, variance_floor=floor)


@pytest.mark.parametrize(("floor", "largest"), [(NO_FLOOR, 28_600), ({}, 100.5)], ids=str)
def test_floor_caps_the_output_of_a_nearly_constant_channel(on, layout, floor, largest):
    x = two_channels([0.01, -0.01] * 49 + [0.01, 300])
    got = on.run(x, layout=layout, **floor)
    assert got.y.max() == pytest.approx(largest, rel=1e-3)
    on.check(x, layout=layout, **floor)


def test_outlier_does_not_move_the_running_statistics(on, layout):
    x = two_channels([*range(1, 20), 1000])
    layer = on.run(x, layout=layout, momentum=1.0, **NO_FLOOR).layer
    assert layer.running_mean.tolist() == pytest.approx([10, 10])
    assert layer.running_var.tolist() == pytest.approx([95 / 3, 95 / 3])


def test_many_equal_outliers_hide_themselves(on, layout):
    x = two_channels([*torch.randn(94), *[1000] * 6])
    assert_close(on.run(x, layout=layout).y, oracle.formula(x, threshold=None).y, 1e-5)


def test_forward_and_backward_agree_on_values_at_the_threshold(on, layout):
    # Steps of one unit in the last place, so that the threshold falls between neighbours.
    x = 4096 + torch.randn(8, 6, 8, 8).mul(20).round() / 2048
    got = on.run(x, torch.ones_like(x), layout=layout, threshold=1.5)
    # Only with the same mask on both sides does ∂L/∂x sum to zero.
    size = got.grads["x"].abs().sum((0, 2, 3))
    assert (got.grads["x"].sum((0, 2, 3)).abs() < 1e-5 * size).all()


def test_same_input_gives_the_same_bits(on, layout):
    x, grad = with_tails(8, 5, 12, 12), torch.randn(8, 5, 12, 12)
    first, second = (on.run(x, grad, layout=layout) for _ in range(2))
    torch.testing.assert_close(
        (first.y, first.grads, first.layer.state_dict()),
        (second.y, second.grads, second.layer.state_dict()),
        rtol=0,
        atol=0,
    )
