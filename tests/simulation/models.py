"""Small models, and rounding written with torch's own fake quantisation."""

import torch
from torch import nn


def fake(x, peak=None, largest=127):
    peak = x.detach().abs().max() if peak is None else peak
    return torch.fake_quantize_per_tensor_affine(x, float(peak / largest), 0, -largest, largest)


def fake_rows(weight, largest=127):
    return torch.stack([fake(row, largest=largest) for row in weight.detach()])


def net():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(64, 5),
    )


def images(count=8):
    return torch.randn(count, 3, 6, 6)


class Conv1D(nn.Module):
    """In the manner of Hugging Face's."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Running(nn.Module):
    """Holds the given parts, and runs `run(self, ...)`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def brittle(outputs=8, width=16, between=()):
    """Two linear layers with one channel between them scaled by 1000 and back."""
    first, second = nn.Linear(8, width), nn.Linear(width, outputs)
    first.weight.data[0] *= 1000
    first.bias.data[0] *= 1000
    second.weight.data[:, 0] /= 1000
    return nn.Sequential(first, *between, second)


def relative_error(found, expected):
    return ((found - expected).double().norm() / expected.double().norm()).item()
