import contextlib
from types import SimpleNamespace

import torch
from torch import nn

import trimnorm


class Around(nn.Module):
    """`operation(layer(x))`, so that the operation meets a tensor that nothing else holds."""

    def __init__(self, operation, layer=None):
        super().__init__()
        self.layer, self.operation = layer or nn.Conv2d(3, 8, 1), operation

    def forward(self, x):
        return self.operation(self.layer(x)) + 0  # and the caller holds no output that it saved


def small_cnn(inplace=False):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace), nn.Dropout(0.1)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(inplace), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(8 * 8 * 8, 4)),
    )


def images(count=8):
    return torch.randn(count, 3, 16, 16)


def loss_of(output):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return (output.float() * weights).sum()


def gradient_of(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def step(model, x, bits=0, forward=None):
    """One seeded forward and backward, in a block unless `bits` is 0."""
    model.zero_grad()
    torch.manual_seed(1)
    with trimnorm.compress(model, bits) if bits else contextlib.nullcontext() as saved:
        output = (forward or model)(x)
        loss_of(output).backward()
    return SimpleNamespace(output=output.detach(), gradient=gradient_of(model), saved=saved)


def compared(model, x, bits=8, forward=None):
    """Return the gradient's error and the share of bytes kept. The outputs must be equal."""
    stock, ours = step(model, x, 0, forward), step(model, x, bits, forward)
    assert torch.equal(ours.output, stock.output)
    return error(ours.gradient, stock.gradient), ours.saved.after / ours.saved.before
