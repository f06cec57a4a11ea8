"""Each row of the table says what is true of its stock module, and is all that fusion needs."""

import math

import pytest
import torch
from torch import nn

import trimnorm
from tests.kernels.harness import TOLERANCE
from tests.surgery.models import fused
from trimnorm.errors import UserError
from trimnorm.kernels import autograd, dispatch
from trimnorm.kernels.activations import ACTIVATIONS, Activation
from trimnorm.kernels.contract import Inputs, Saved, Settings

MISSING = Activation(nn.Tanh, torch.tanh, lambda grad, z: grad / torch.cosh(z) ** 2)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_row_agrees_with_its_stock_module(name):
    row = ACTIVATIONS[name]
    z = torch.linspace(-8, 8, 200, dtype=torch.float64, requires_grad=True)
    y, grad = row.module()(z), torch.randn_like(z)
    (want,) = torch.autograd.grad(y, z, grad)
    torch.testing.assert_close(row.forward(z), y)
    torch.testing.assert_close(row.backward(grad, y if row.from_output else z), want)


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_activation_that_a_backend_lacks_raises_and_changes_nothing(backend, monkeypatch):
    pytest.importorskip(backend)
    monkeypatch.setitem(ACTIVATIONS, "tanh", MISSING)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    layer = trimnorm.FilteredBatchNorm1d(3, activation="tanh", device=device)
    with trimnorm.backend(backend), pytest.raises(UserError, match=f"{backend} .* no 'tanh'"):
        layer(torch.randn(40, 3, device=device))
    assert layer.num_batches_tracked == 0
    assert not layer.running_mean.any()


@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # Triton's interpreter
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_backend_equals_the_stock_module_at_kinks_and_beyond_the_finite(on, name, add):
    kinks = [kink + step for kink in (-3, 0, 3, 6) for step in (-(2**-5), 0, 2**-5)]
    values = [*kinks, -1e4, -20, 20, 1e4, -math.inf, math.inf, math.nan]
    settings = Settings(math.inf, 0.0, activation=name)
    standard = [-math.inf, math.inf, 2, 0, 1, 2, 0, 1]  # no bounds, mean 0 and variance 1
    stats = torch.tensor([standard] * len(values), dtype=torch.float64).T.contiguous().to(on.device)
    for dtype in on.dtypes:
        x = torch.tensor([values], dtype=dtype, device=on.device)
        residual = torch.full_like(x, -(2**-8)) if add else None  # 6 less this rounds to 6
        backend = dispatch.choose(x, on.backend)
        y = backend.apply(Inputs(x, residual=residual), stats, settings)
        saved = Saved(x, None, None, autograd.extra_for(y, residual, settings), stats)
        slopes = backend.backward_sums(torch.ones_like(x), saved, settings)[0][0]

        # One by one, as on a GPU: torch's vector code has other slopes at NaN.
        z = (x.double() + (residual if add else 0)).cpu()[0].requires_grad_()
        want = torch.stack([ACTIVATIONS[name].module()(value) for value in z])
        (want_slopes,) = torch.autograd.grad(want.sum(), z)
        if on.backend == "torch":  # it calls that vector code, in which oneDNN's GELU of inf is NaN
            wide = torch.promote_types(dtype, torch.float32)
            want = ACTIVATIONS[name].module()(z.to(on.device, wide)).cpu().double()
        for got, expected in (y[0], want), (slopes, want_slopes):
            torch.testing.assert_close(
                got.cpu().double(), expected, rtol=TOLERANCE[dtype], atol=1e-6, equal_nan=True
            )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_stock_module_is_fused_and_comes_back(name):
    stock = ACTIVATIONS[name].module
    built = trimnorm.FilteredBatchNorm1d(3, activation=name)
    model, x = nn.Sequential(nn.BatchNorm1d(3), stock(), built).eval(), 5 * torch.randn(40, 3)
    want = model(x)
    trimnorm.convert(model, fuse=True)
    assert fused(model, x) == {"0": name, "2": name}
    torch.testing.assert_close(model(x), want)
    trimnorm.revert(model)
    assert [type(step) for step in (*model[:2], *model[2])] == [nn.BatchNorm1d, stock] * 2
    torch.testing.assert_close(model(x), want)


def test_module_with_other_arguments_is_not_fused():
    edited = nn.ReLU6()
    edited.max_val = 4.0
    for module in nn.LeakyReLU(0.2), nn.GELU("tanh"), nn.Hardtanh(0, 4), edited:
        model = trimnorm.convert(nn.Sequential(nn.BatchNorm1d(3), module), fuse=True)
        assert fused(model, torch.randn(40, 3)) == {}
