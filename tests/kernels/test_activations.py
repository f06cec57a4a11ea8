"""Each row of the table says what is true of its stock module, and is all that fusion needs."""

import pytest
import torch
from torch import nn

import trimnorm
from trimnorm.errors import UserError
from trimnorm.kernels.activations import ACTIVATIONS, Activation

LEAKY = Activation(
    nn.LeakyReLU,
    lambda z: torch.where(z <= 0, 0.2 * z, z),
    lambda grad, z: torch.where(z <= 0, 0.2 * grad, grad),
    arguments={"negative_slope": 0.2},
)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_row_agrees_with_its_stock_module(name):
    row = ACTIVATIONS[name]
    z = torch.linspace(-8, 8, 200, dtype=torch.float64, requires_grad=True)
    y, grad = row.module(**row.arguments)(z), torch.randn_like(z)
    (want,) = torch.autograd.grad(y, z, grad)
    torch.testing.assert_close(row.forward(z), y)
    torch.testing.assert_close(row.backward(grad, y if row.from_output else z), want)
    assert row.idempotent == torch.equal(row.forward(y), y)


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_activation_that_a_backend_lacks_raises_and_changes_nothing(backend, monkeypatch):
    pytest.importorskip(backend)
    monkeypatch.setitem(ACTIVATIONS, "leaky", LEAKY)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    layer = trimnorm.FilteredBatchNorm1d(3, activation="leaky", device=device)
    with trimnorm.backend(backend), pytest.raises(UserError, match=f"{backend} .* no 'leaky'"):
        layer(torch.randn(40, 3, device=device))
    assert layer.num_batches_tracked == 0
    assert not layer.running_mean.any()


def test_module_is_fused_only_with_its_rows_arguments_and_gets_them_back(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "leaky", LEAKY)
    model = nn.Sequential(
        nn.BatchNorm1d(3),
        nn.LeakyReLU(0.2),
        nn.BatchNorm1d(3),
        nn.LeakyReLU(0.5),
        trimnorm.FilteredBatchNorm1d(3, activation="leaky"),
    ).eval()
    x = torch.randn(40, 3)
    want = model(x)
    trimnorm.convert(model, fuse=True)
    assert [model[0].activation, model[2].activation] == ["leaky", None]
    torch.testing.assert_close(model(x), want)
    part = model[:2]
    trimnorm.revert(model)
    assert [step.negative_slope for step in (*model[1::2], part[1])] == [0.2, 0.5, 0.2, 0.2]
    torch.testing.assert_close(model(x), want)
