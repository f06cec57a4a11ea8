from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset


def rows():
    """Reads its labels itself, from a file that the study does not name."""
    x = torch.arange(320.0).view(80, 4).sin()
    y = torch.tensor([*map(int, Path(__file__).with_name("labels.txt").read_text())])
    return TensorDataset(x[:64], y[:64]), TensorDataset(x[64:], y[64:])


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
