"""What every task has. The class tells a report what to show; an instance serves one trial."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from trimnorm.common.replica import Replica
from trimnorm.datasets import Batch, Data
from trimnorm.tasks.metrics import TRAIN_LOSS, VAL_LOSS, Metric
from trimnorm.tasks.own_metrics import OwnMetrics

# From (outputs, targets) to those of the rows that may be trained on: `StepGuard.sound`.
RowFilter = Callable[[object, object], tuple[object, object]]


class Task(ABC):
    """A loss, and an evaluation on the validation set."""

    metrics: tuple[Metric, ...]  # those that `evaluate` can give
    # The verdict rests on the first of these that a study has, or else on a loss. Fixing it
    # beforehand keeps a report from picking whichever metric happens to look good.
    deciding: tuple[Metric, ...]
    by_step = False  # whether its results are told in steps rather than epochs

    def __init__(self, data: Data, own: OwnMetrics) -> None:
        self.data, self.own = data, own

    @property
    def keys(self) -> list[str]:
        """The keys of all metrics that an evaluation can give."""
        return [*(metric.key for metric in self.metrics), *self.own.functions]

    @classmethod
    def reported(cls) -> list[Metric]:
        """Return the metrics that a report has columns for."""
        return list(dict.fromkeys([TRAIN_LOSS, VAL_LOSS, *cls.metrics]))

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, sound: RowFilter | None = None) -> Tensor:
        """Run the model, and return the mean loss of the rows that `sound` keeps."""

    @abstractmethod
    def evaluate(
        self, model: nn.Module, batches: Iterable[Batch], replica: Replica
    ) -> dict[Metric, float]:
        """From this replica's batches to the whole set's metrics. The caller sets eval mode.

        The outputs and the targets also go to `own`, for the caller to take.
        """
