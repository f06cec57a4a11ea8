"""A regression's mean absolute error and R², from sums that batches and ranks can add up."""

import torch
from torch import Tensor

from trimnorm.common.replica import Replica
from trimnorm.tasks.metrics import Metric

MAE = Metric("mae", "mean absolute error", higher_is_better=False)
R2 = Metric("r2", "R²", higher_is_better=True, percent=True)


class Residuals:
    """R² pools the outputs: all squared errors, over all squares about each output's own mean."""

    def __init__(self, one_target: Tensor) -> None:
        # Targets are summed as distances from this one, or a large mean would cancel their spread.
        self.origin = one_target.double().flatten()
        self.sums = self.origin.new_zeros(5, len(self.origin))

    def add(self, outputs: object, targets: Tensor) -> None:
        """Outputs that are not one number for each number of the targets count for nothing."""
        shape = len(targets), len(self.origin)
        if not isinstance(outputs, Tensor) or outputs.squeeze().shape != targets.squeeze().shape:
            return
        if targets[0].numel() == len(self.origin):
            wanted = targets.double().reshape(shape)
            error, spread = outputs.double().reshape(shape) - wanted, wanted - self.origin
            terms = torch.ones_like(error), error.abs(), error.square(), spread, spread.square()
            self.sums += torch.stack(terms).sum(1)

    def metrics(self, replica: Replica) -> dict[Metric, float]:
        """Return both over all ranks, or neither if no output had its target's shape."""
        count, absolute, squared, spread, spread_squared = replica.total(self.sums)
        if not count.any():
            return {}
        variation = (spread_squared - spread.square() / count).sum()
        explained = torch.where(variation > 0, 1 - squared.sum() / variation, torch.nan)
        return {MAE: (absolute.sum() / count.sum()).item(), R2: 100 * explained.item()}
