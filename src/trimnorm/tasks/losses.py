"""A batch's forward pass and its loss."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trimnorm.common.user_code import UserFunction
from trimnorm.datasets import Batch, DataInfo
from trimnorm.errors import UserError
from trimnorm.models.config import ModelConfig

# Gives the mean loss, and the class scores where top-1 and top-5 make sense.
Loss = Callable[[nn.Module, Batch], tuple[Tensor, Tensor | None]]


def build_loss(config: ModelConfig, info: DataInfo, base: Path) -> Loss:
    if info.task == "detection":
        if config.loss is not None:
            raise UserError("model.loss does not apply to a detector, which returns its own losses")
        return _detection_loss
    if config.loss is None:
        return partial(_supervised_loss, partial(_cross_entropy, info.classes))
    criterion = UserFunction("model.loss", config.loss, base).load()
    return partial(_supervised_loss, criterion() if isinstance(criterion, type) else criterion)


def _detection_loss(model: nn.Module, batch: Batch) -> tuple[Tensor, None]:
    losses = model(batch.inputs, batch.targets)
    return torch.stack([loss.float() for loss in losses.values()]).sum(), None


def _supervised_loss(
    criterion: Callable[[Any, Any], Tensor], model: nn.Module, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    outputs = model(batch.inputs)
    loss = criterion(outputs, batch.targets)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise UserError(f"model.loss returned {_describe(loss)}; return the batch's mean, a scalar")
    return loss, outputs if _are_class_scores(outputs, batch.targets) else None


def _cross_entropy(classes: int | None, outputs: Any, targets: Any) -> Tensor:
    if not _are_class_scores(outputs, targets):
        raise UserError(
            "the default loss takes a row of class scores and an integer label for each sample, "
            f"got {_describe(outputs)} and {_describe(targets)}; "
            'name your own as model.loss = "module:function"'
        )
    if classes is not None and outputs.shape[1] < classes:
        raise UserError(f"the model scores {outputs.shape[1]} classes, but the data has {classes}")
    return F.cross_entropy(outputs, targets.long())


def _are_class_scores(outputs: Any, targets: Any) -> bool:
    return (
        isinstance(outputs, Tensor)
        and isinstance(targets, Tensor)
        and (outputs.ndim, targets.ndim) == (2, 1)
        and outputs.shape[1] > 1
        and not targets.is_floating_point()
    )


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
