"""Tasks whose model maps inputs to outputs, and whose loss compares those with the targets."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trimnorm.common.replica import Replica
from trimnorm.common.user_code import UserFunction
from trimnorm.datasets import Batch, Data
from trimnorm.datasets.data import are_labels
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig
from trimnorm.tasks.broadcasting import Compare, call_unless_broadcasting
from trimnorm.tasks.metrics import VAL_LOSS, Metric
from trimnorm.tasks.own_metrics import OwnMetrics, load_comparison
from trimnorm.tasks.residuals import MAE, R2, Residuals
from trimnorm.tasks.task import RowFilter, Task

TOP1 = Metric("top1", "top-1 accuracy", higher_is_better=True, percent=True)
TOP5 = Metric("top5", "top-5 accuracy", higher_is_better=True, percent=True)


class Classification(Task):
    """A user's loss, or cross-entropy; and top-1 and top-5 wherever outputs are class scores."""

    metrics: tuple[Metric, ...] = (VAL_LOSS, TOP1, TOP5)
    deciding: tuple[Metric, ...] = (TOP1,)

    def __init__(self, model: ModelConfig, data: Data, base: Path, own: OwnMetrics) -> None:
        super().__init__(data, own)
        self.criterion: Compare = self._cross_entropy
        if model.loss is not None:
            function = UserFunction("model.loss", model.loss, base)
            self.criterion = partial(
                call_unless_broadcasting, load_comparison(function), setting=function.setting
            )

    def _cross_entropy(self, outputs: object, targets: object) -> Tensor:
        if self.data.info.classes == 1:
            raise UserError(
                "the data has only one class, so there is nothing to tell apart; give it at least "
                "two, for images as the folders train/cat/ and train/dog/"
            )
        if not (_are_scores(outputs) and are_labels(targets)):
            raise UserError(
                "the default loss takes a row of class scores and an integer label for each "
                f"sample, got {_describe(outputs)} and {_describe(targets)}; "
                'name your own as model.loss = "module:function"'
            )
        scored, classes = outputs.shape[1], self.data.info.classes
        if classes is not None and scored < classes:
            raise UserError(f"the model scores {scored} classes, but the data has {classes}")
        return F.cross_entropy(outputs, targets.long())

    def loss(self, model: nn.Module, batch: Batch, sound: RowFilter | None = None) -> Tensor:
        pair = model(batch.inputs), batch.targets
        return self._compare(*(sound(*pair) if sound else pair))

    def evaluate(
        self, model: nn.Module, batches: Iterable[Batch], replica: Replica
    ) -> dict[Metric, float]:
        first_targets = self.data.example and self.data.example.targets
        residuals = None
        if MAE in self.metrics and isinstance(first_targets, Tensor):
            residuals = Residuals(first_targets.to(replica.device))
        averaged = VAL_LOSS, TOP1, TOP5
        table = torch.zeros(2, len(averaged), dtype=torch.float64, device=replica.device)
        sums, samples = (dict(zip(averaged, row, strict=True)) for row in table)
        for batch in batches:
            outputs, targets = model(batch.inputs), batch.targets
            if residuals is not None:
                residuals.add(outputs, targets)
            self.own.add_batch(outputs, targets)
            totals = {VAL_LOSS: self._compare(outputs, targets).double() * batch.size}
            if _are_scores(outputs) and are_labels(targets):
                best = outputs.topk(min(5, outputs.shape[1])).indices
                hits = (best == targets[:, None]) & ~outputs.isnan().any(1, keepdim=True)
                totals |= {TOP1: 100 * hits[:, 0].sum(), TOP5: 100 * hits.sum()}
            for metric, total in totals.items():
                sums[metric] += total
                samples[metric] += batch.size
        replica.total(table)
        means = {metric: (sums[metric] / n).item() for metric, n in samples.items() if n}
        return means | (residuals.metrics(replica) if residuals else {})

    def _compare(self, outputs: object, targets: object) -> Tensor:
        loss = self.criterion(outputs, targets)
        if isinstance(loss, Tensor) and not loss.ndim:
            return loss
        raise UserError(f"model.loss returned {_describe(loss)}; return the batch's mean, a scalar")


class Regression(Classification):
    """A user's loss on any other targets. Its results keep top-1 and top-5, left empty.

    The loss decides: only the user knows whether the outputs estimate the targets, or are logits.
    """

    metrics = (*Classification.metrics, MAE, R2)


def _are_scores(outputs: object) -> TypeGuard[Tensor]:
    """Whether there is a row of class scores for each sample."""
    return isinstance(outputs, Tensor) and outputs.ndim == 2 and outputs.shape[1] > 1


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
