"""Every backend against the formula in float64, and against the stock layer."""

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn

from tests.kernels.harness import DENSE, STRIDED, assert_close, with_tails
from trimnorm.kernels.activations import ACTIVATIONS

SETTINGS = st.fixed_dictionaries(
    {
        "threshold": st.sampled_from([None, 1.5, 2.0, 4.0]),
        "target_mean": st.sampled_from([0.0, 0.5, -2.0]),
        "target_std": st.sampled_from([1.0, 0.25, 3.0]),
        "variance_floor": st.sampled_from([0.0, 0.01, 0.6]),
        "activation": st.sampled_from([None, *ACTIVATIONS]),
        "affine": st.booleans(),
    }
)
SHAPES = st.tuples(
    st.integers(3, 9), st.sampled_from([1, 2, 3, 5, 17]), st.lists(st.integers(1, 7), max_size=3)
).map(lambda parts: (parts[0], parts[1], *parts[2]))
OUTLIERS = st.lists(st.tuples(st.integers(0), st.sampled_from([8.0, -30.0, 200.0])), max_size=6)


@pytest.mark.filterwarnings("ignore:with .* values")
@settings(max_examples=60)
@given(st.data(), SHAPES, OUTLIERS, st.sampled_from(DENSE + STRIDED), st.booleans(), SETTINGS)
def test_any_shape_strides_and_outliers(on, data, shape, outliers, layout, add, keywords):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    dtype = data.draw(st.sampled_from(on.dtypes))
    x = torch.randn(shape) + torch.randn(())
    for place, value in outliers:
        x.view(-1)[place % x.numel()] = value
    residual = torch.randn(shape).to(dtype) if add else None
    on.check(x.to(dtype), residual=residual, layout=layout, on_edge=reject, **keywords)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_fused_activation_and_residual(on, activation, add, layout):
    x = with_tails(6, 5, 7, 7)
    residual = torch.randn_like(x) if add else None
    on.check(x, residual=residual, layout=layout, activation=activation, threshold=2.0)


@pytest.mark.parametrize("layout", DENSE)
def test_every_dtype(on, layout):
    for dtype in on.dtypes:
        x, residual = with_tails(2, 6, 3, 9, 5).to(dtype)
        on.check(x, layout=layout, activation="silu")
        on.check(x, layout=layout, activation="relu", residual=residual)


@pytest.mark.parametrize("layout", DENSE)
def test_floor_that_binds_in_only_some_channels(on, layout):
    x = torch.randn(10, 4, 5, 5)
    x[3, 1, 2, 2], x[0, 3, 0, 4] = 900, -4000
    on.check(x, layout=layout, variance_floor=0.01, target_std=2.0, target_mean=0.5)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("momentum", [0.1, 0.7, None])
def test_without_filtering_it_is_the_stock_layer(on, momentum, layout):
    stock = nn.BatchNorm2d(3, momentum=momentum).double()
    ours = on.layer(torch.empty(1, 3, 1, 1), momentum=momentum, threshold=None)
    for _ in range(3):
        x, grad = 2 * with_tails(5, 3, 4, 6) + 1, torch.randn(5, 3, 4, 6)
        got = on.run(x, grad, layer=ours, layout=layout)
        x = x.double().requires_grad_()
        y = stock(x)
        assert_close(got.y, y.detach(), 1e-5)
        wanted = torch.autograd.grad(y, [x, *stock.parameters()], grad.double())
        for found, expected in zip(got.grads.values(), wanted, strict=True):
            assert_close(found, expected, 1e-5)
    for name, expected in stock.state_dict().items():
        assert_close(ours.state_dict()[name], expected, 1e-6)


@pytest.mark.parametrize("layout", DENSE)
def test_running_statistics_average_the_unfolded_values(on, layout):
    like = torch.empty(1, 3, 1, 1)
    plain, scaled = on.layer(like), on.layer(like, target_mean=0.5, target_std=4.0)
    for step in range(3):
        x = (step + 1) * with_tails(8, 3, 4, 4) + step
        for layer in plain, scaled:
            on.run(x, layer=layer, layout=layout)
    x = x.to(on.device)
    assert_close(scaled.eval()(x), (4 * plain.eval()(x) + 0.5).detach().cpu(), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_parameters_and_buffers_of_another_dtype(on, dtype):
    x = with_tails(8, 3, 4, 4)
    want, got = on.run(x), on.run(x, dtype=dtype)
    assert_close(got.y, want.y, 1e-6)
    assert got.grads["weight"].dtype == got.layer.running_var.dtype == dtype
    assert_close(got.layer.running_var, want.layer.running_var.cpu(), 8e-3)
    assert_close(got.grads["weight"], want.grads["weight"].cpu(), 8e-3)


def test_parameters_and_buffers_with_strides(on):
    x, grad = with_tails(8, 3, 4, 4), torch.randn(8, 3, 4, 4)
    layer = on.layer(x)
    for tensor in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        tensor.data = torch.stack([tensor.data, tensor.data + 7], 1)[:, 0]
    want, got = on.run(x, grad), on.run(x, grad, layer=layer)
    torch.testing.assert_close((got.y, got.grads), (want.y, want.grads))
    torch.testing.assert_close(layer.state_dict(), want.layer.state_dict())


@pytest.mark.parametrize("layout", DENSE)
def test_tally_counts_what_was_dropped(on, layout):
    x = torch.randn(10, 2, 5, 2).clamp(-2, 2)
    x[0, 0, 0, 0] = 5000
    layer = on.run(x, layout=layout, variance_floor=0).layer
    on.run(x.clamp(-2, 2), layer=layer, layout=layout)
    assert layer._tally.read() == (2, pytest.approx(1 / 400), 0.5, on.backend)
