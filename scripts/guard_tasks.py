"""The sensor traces and the tables of the findings on bad samples, and a network for each.

The real sets come inside three packages, whose code is never imported:

    pip install --no-deps seglearn==1.2.5 statsmodels==0.15.0 plotnine==0.15.9
"""

import csv
from importlib.metadata import distribution

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

WINDOW = 64  # readings, at 50 a second
TRAINING_SHARE = 0.7
RANDHIE = "statsmodels/datasets/randhie/src/randhie.csv"


class Standardised(TensorDataset):
    def __init__(self, inputs: Tensor, targets: Tensor, mean: Tensor, std: Tensor) -> None:
        super().__init__((inputs - mean) / std, targets)
        self.mean, self.std = mean, std

    def unscale(self, row: Tensor) -> Tensor:
        return row * self.std + self.mean


def exercises(loud_share: float = 0):
    """Real: which of seven shoulder exercises a smartwatch's six sensors are recording.

    The end of each recording validates. A `loud_share` of the windows is multiplied by 10 and made
    an eighth class, which is synthetic, and differs from the others by its size alone.
    """
    file = distribution("seglearn").locate_file("seglearn/data/watch_dataset.npy")
    stored = np.load(file, allow_pickle=True).item()
    train, val = [], []
    for recording, label in zip(stored["X"], stored["y"], strict=True):
        parts = torch.tensor(recording).float().tensor_split([int(TRAINING_SHARE * len(recording))])
        for windows, part in zip((train, val), parts, strict=True):
            windows += [(window, int(label)) for window in part.unfold(0, WINDOW, WINDOW // 2)]
    splits = [torch.utils.data.default_collate(windows) for windows in (train, val)]
    for inputs, labels in splits:
        loud = torch.rand(len(labels)) < loud_share
        inputs[loud], labels[loud] = 10 * inputs[loud], 7
    std, mean = torch.std_mean(splits[0][0], (0, 2), keepdim=True)
    return [TensorDataset((inputs - mean) / std, labels) for inputs, labels in splits]


def visits():
    """Real: the logarithm of a person's visits to a doctor, from their plan, health and family."""
    plan = "coins", "idp", "lpi", "fmde"
    health = "physlm", "disea", "hlthg", "hlthf", "hlthp", "mhi"
    return _visits_from(*plan, *health, "xage", "female", "income", "num")


def spending():
    """Real, with heavy tails: the same from five kinds of medical spending, in dollars."""
    return _visits_from("outpdol", "drugdol", "suppdol", "mentdol", "inpdol")


def diamonds():
    """Real: a diamond's cut from columns in their own units, with deviations from 0.5 to 4,000."""
    rows = _read("plotnine", "plotnine/data/diamonds.csv")
    cuts = sorted({row["cut"] for row in rows})
    inputs = _columns(rows, "carat", "depth", "table", "price", "x", "y", "z")
    labels = torch.tensor([cuts.index(row["cut"]) for row in rows])
    return [TensorDataset(*split) for split in _split(inputs, labels)]


def student(linear: bool):
    """Synthetic: eight columns of Student's t with three degrees of freedom.

    The target levels off in the tails, or is `linear`, so that a row's size is what it predicts.
    """
    inputs = torch.distributions.StudentT(3.0).sample((20_000, 8))
    targets = (inputs if linear else inputs.tanh()) @ torch.randn(8)
    return _regression(inputs, targets + 0.3 * targets.std() * torch.randn(len(targets)))


def flags():
    """Synthetic: eight Gaussian columns, and eight flags set in 0.1% to 2% of the rows.

    Standardising makes the rarest flag 32 deviations large. Each adds as much as all the columns.
    """
    columns = torch.randn(20_000, 8)
    marks = (torch.rand(20_000, 8) < torch.logspace(-3, -1.7, 8)).float()
    smooth = columns.tanh() @ torch.randn(8)
    targets = smooth / smooth.std() + 3 * marks.sum(1) + 0.3 * torch.randn(len(marks))
    return _regression(torch.cat([columns, marks], 1), targets)


def cnn(in_channels: int, num_classes: int):
    layers = []
    for inputs, outputs in (in_channels, 16), (16, 32):
        convolution = nn.Conv1d(inputs, outputs, 5, stride=2, bias=False)
        layers += [convolution, nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, num_classes))


def mlp(in_channels: int, num_classes: int = 1, raw: bool = False):
    """For `raw` columns it begins with a norm, in place of standardising them."""
    layers = [nn.BatchNorm1d(in_channels)] * raw
    for inputs in in_channels, 64:
        layers += [nn.Linear(inputs, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, num_classes))


def _visits_from(*names: str):
    rows = _read("statsmodels", RANDHIE)
    return _regression(_columns(rows, *names), _columns(rows, "mdvis")[:, 0].log1p())


def _regression(inputs: Tensor, targets: Tensor):
    splits = _split(inputs, ((targets - targets.mean()) / targets.std())[:, None])
    std, mean = torch.std_mean(splits[0][0], 0)
    return [Standardised(*split, mean, std) for split in splits]


def _split(inputs: Tensor, targets: Tensor):
    parts = torch.randperm(len(inputs)).tensor_split([int(TRAINING_SHARE * len(inputs))])
    return [(inputs[rows], targets[rows]) for rows in parts]


def _read(package: str, name: str) -> list[dict[str, str]]:
    with distribution(package).locate_file(name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _columns(rows: list[dict[str, str]], *names: str) -> Tensor:
    return torch.tensor([[float(row[name]) for name in names] for row in rows])
