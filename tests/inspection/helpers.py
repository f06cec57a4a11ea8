"""Small models and data with known outliers."""

import torch
from torch import nn


def gaussian_batches(count=3, shape=(8, 3, 8, 8), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


def planted_batches():
    """Input 13 holds −60 in channel 2 at (5, 1); input 2 holds 15 in channel 0."""
    batches = gaussian_batches()
    batches[1][5, 2, 5, 1] = -60
    batches[0][2, 0, 0, 0] = 15
    return batches


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
        nn.Conv2d(4, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 2),
    )


def kinds(found):
    return {finding["kind"]: finding for finding in found.to_dict()["findings"]}


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
