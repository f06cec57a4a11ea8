"""From a model with stock batch norms to the one that an arm trains."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import tree_map_only
from trimnorm.errors import UserError
from trimnorm.study.arms.guard import add_guard
from trimnorm.study.arms.norms import Calibrate, apply_norm
from trimnorm.study.arms.replacements import batch_norms, is_own
from trimnorm.study.arms.rounding import add_rounding
from trimnorm.study.schema import TrialConfig


def make_variant(
    model: nn.Module,
    config: TrialConfig,
    *,
    base: Path = Path(),
    sync: bool = False,
    calibrate: Calibrate | None = None,
) -> None:
    """Give the model a trial's guard, precision, norm and rounding, in place."""
    if config.train.guard:
        add_guard(model)
    wide = config.train.precision == "float64"
    if wide:  # first, so that what is folded into the norms is not rounded to float32
        model.double().register_forward_pre_hook(lambda _, inputs: widened(inputs))
    apply_norm(model, config.norm, base=base, sync=sync, calibrate=calibrate)
    if config.train.update_bn:
        _check_updatable(model)
    if wide:
        model.double()  # any new layers
    if config.train.rounds:
        add_rounding(model, config.train)


def _check_updatable(model: nn.Module) -> None:
    for layer in filter(is_own, model.modules()):
        if list(layer.buffers()) and not batch_norms(layer):
            raise UserError(
                f"update_bn resets the statistics of batch norms alone, and would miss those of "
                f"your {type(layer).__name__}; set update_bn = false in its arm"
            )


def widened(tensors: Any) -> Any:
    """Any nest of tensors, with its floating-point ones in float64."""
    return tree_map_only(Tensor, lambda x: x.double() if torch.is_floating_point(x) else x, tensors)
