"""Train on a raw table with gaps and bad targets, under Lightning.

    pip install lightning
    python examples/table_lightning.py

The table is made up: houses with columns in very different units, a plot size that is mostly
missing, a few areas typed in the wrong unit, and prices that are NaN or -9999 where nobody knew.
"""

import logging
import warnings

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trimnorm


def houses(count):
    """Return the columns area, year, plot and garage, and the logarithm of the price."""
    area = (4.7 + 0.4 * torch.randn(count)).exp()
    year = torch.randint(1900, 2025, (count,)).float()
    plot = (6.5 + 0.8 * torch.randn(count)).exp()
    garage = (torch.rand(count) < 0.3).float()
    price = area.log() + (year - 1960) / 200 + 0.1 * plot.log() + 0.2 * garage - 5.4
    plot[torch.rand(count) < 0.6] = torch.nan
    return torch.stack([area, year, plot, garage], 1), price[:, None] + 0.1 * torch.randn(count, 1)


class Regressor(lightning.LightningModule):
    def __init__(self, guarded):
        super().__init__()
        self.guarded = guarded
        self.net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch):
        outputs, targets = self.net(batch[0]), batch[1]
        if self.guarded:
            outputs, targets = self.steps.sound(outputs, targets)
        return nn.functional.mse_loss(outputs, targets)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.003)
        if self.guarded:
            self.steps = trimnorm.StepGuard(self, optimizer)
        return optimizer


def fit(x, y, guarded):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    model = Regressor(guarded)
    if guarded:
        trimnorm.add_guard(model.net, loader)
    lightning.Trainer(max_epochs=10, accelerator="cpu", barebones=True).fit(model, loader)
    return model


@torch.no_grad()
def r_squared(model, x, y):
    return 1 - (model.net.eval()(x) - y).square().mean() / y.var()


def main():
    logging.disable(logging.INFO)  # Lightning's banners and tips
    warnings.filterwarnings("ignore", module="lightning")
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = houses(8000), houses(2000)
    lot = torch.rand(len(x))
    x[lot < 0.01, 0] *= 10_000  # square centimetres
    y[(lot > 0.50) & (lot < 0.51)] = torch.nan
    y[lot > 0.98] = -9999

    finite = y.isfinite()[:, 0]
    usual = fit(x[finite].nan_to_num(), y[finite], guarded=False)
    print(
        f"R² with the NaNs filled or dropped: {r_squared(usual, test_x.nan_to_num(), test_y):.3f}"
    )
    sound = finite & (lot >= 0.01) & (lot <= 0.98)
    cleaned = fit(x[sound].nan_to_num(), y[sound], guarded=False)
    print(f"R² with every bad row removed: {r_squared(cleaned, test_x.nan_to_num(), test_y):.3f}")
    model = fit(x, y, guarded=True)
    print(f"R² on the raw table, with both guards: {r_squared(model, test_x, test_y):.3f}")
    print(trimnorm.status(model))
    print(model.steps)


if __name__ == "__main__":
    main()
