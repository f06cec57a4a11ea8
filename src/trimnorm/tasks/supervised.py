"""Tasks whose model maps inputs to outputs, and whose loss compares those with the targets."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trimnorm.common.replica import Replica
from trimnorm.common.user_code import UserFunction
from trimnorm.datasets import Batch, Data
from trimnorm.datasets.user_data import are_labels
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig
from trimnorm.tasks.metrics import VAL_LOSS, Metric
from trimnorm.tasks.own_metrics import OwnMetrics, load_comparison
from trimnorm.tasks.pairing import Compare, check_pairing
from trimnorm.tasks.residuals import MAE, R2, Residuals
from trimnorm.tasks.task import Task

TOP1 = Metric("top1", "top-1 accuracy", higher_is_better=True, percent=True)
TOP5 = Metric("top5", "top-5 accuracy", higher_is_better=True, percent=True)


class Supervised(Task):
    """Unless a task overrides them, its default loss and its scores are those of class scores."""

    metrics: tuple[Metric, ...] = (VAL_LOSS, TOP1, TOP5)
    deciding: tuple[Metric, ...] = (TOP1,)

    def __init__(self, model: ModelConfig, data: Data, base: Path, own: OwnMetrics) -> None:
        super().__init__(model, data, base, own)
        self.criterion: Compare = self.default_loss
        self._unchecked: str | None = None  # the setting of a loss not yet known to pair rightly
        if model.loss is not None:
            function = UserFunction("model.loss", model.loss, base)
            self.criterion, self._unchecked = load_comparison(function), function.setting

    def default_loss(self, outputs: Any, targets: Any) -> Tensor:
        if self.data.info.classes == 1:
            raise UserError(
                "the data has only one class, so there is nothing to tell apart; give it at least "
                "two, for images as the folders train/cat/ and train/dog/"
            )
        if not _are_class_scores(outputs, targets):
            raise UserError(
                "the default loss takes a row of class scores and an integer label for each "
                f"sample, got {_describe(outputs)} and {_describe(targets)}; "
                'name your own as model.loss = "module:function"'
            )
        scored, classes = outputs.shape[1], self.data.info.classes
        if classes is not None and scored < classes:
            raise UserError(f"the model scores {scored} classes, but the data has {classes}")
        return F.cross_entropy(outputs, targets.long())

    def scores(self, outputs: Any, targets: Any) -> dict[Metric, Tensor]:
        """Each metric beside the loss, summed over the batch's samples."""
        if not _are_class_scores(outputs, targets):
            return {}
        best = outputs.topk(min(5, outputs.shape[1])).indices
        hits = (best == targets[:, None]) & ~outputs.isnan().any(1, keepdim=True)
        return {TOP1: 100 * hits[:, 0].sum(), TOP5: 100 * hits.sum()}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._compare(model(batch.inputs), batch.targets)

    def evaluate(
        self, model: nn.Module, batches: Iterable[Batch], replica: Replica
    ) -> dict[Metric, float]:
        return self._means(((model(batch.inputs), batch) for batch in batches), replica)

    def _means(
        self, predictions: Iterable[tuple[Any, Batch]], replica: Replica
    ) -> dict[Metric, float]:
        table = torch.zeros(2, len(self.metrics), dtype=torch.float64, device=replica.device)
        sums, samples = (dict(zip(self.metrics, row, strict=True)) for row in table)
        for outputs, batch in predictions:
            self.own.add_batch(outputs, batch.targets)
            loss = self._compare(outputs, batch.targets).double() * batch.size
            for metric, total in ({VAL_LOSS: loss} | self.scores(outputs, batch.targets)).items():
                sums[metric] += total
                samples[metric] += batch.size
        replica.total(table)
        return {metric: (sums[metric] / n).item() for metric, n in samples.items() if n}

    def _compare(self, outputs: Any, targets: Any) -> Tensor:
        if self._unchecked and check_pairing(self._unchecked, self.criterion, outputs, targets):
            self._unchecked = None
        loss = self.criterion(outputs, targets)
        if isinstance(loss, Tensor) and not loss.ndim:
            return loss
        raise UserError(f"model.loss returned {_describe(loss)}; return the batch's mean, a scalar")


class Classification(Supervised):
    @staticmethod
    def suits(data: Data) -> bool:
        return data.own_targets is None or are_labels(data.own_targets)


class Regression(Supervised):
    """A user's loss on any other targets. Its results keep top-1 and top-5, left empty.

    The loss decides: only the user knows whether the outputs estimate the targets, or are logits.
    """

    metrics = (*Supervised.metrics, MAE, R2)

    @staticmethod
    def suits(data: Data) -> bool:
        return True

    def evaluate(
        self, model: nn.Module, batches: Iterable[Batch], replica: Replica
    ) -> dict[Metric, float]:
        if not isinstance(self.data.own_targets, Tensor):
            return super().evaluate(model, batches, replica)
        residuals = Residuals(self.data.own_targets.to(replica.device))

        def predicted(batch: Batch) -> tuple[Any, Batch]:
            outputs = model(batch.inputs)
            residuals.add(outputs, batch.targets)
            return outputs, batch

        return self._means(map(predicted, batches), replica) | residuals.metrics(replica)


def _are_class_scores(outputs: Any, targets: Any) -> bool:
    rows = isinstance(outputs, Tensor) and outputs.ndim == 2 and outputs.shape[1] > 1
    return rows and are_labels(targets)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
