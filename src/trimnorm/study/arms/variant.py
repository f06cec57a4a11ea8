"""From a model with stock batch norms to the one that an arm trains."""

from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import tree_map_only
from trimnorm.study.arms.guard import add_guard
from trimnorm.study.arms.norms import Calibrate, apply_norm
from trimnorm.study.arms.rounding import add_rounding
from trimnorm.study.schema import TrialConfig


def make_variant(
    model: nn.Module, config: TrialConfig, *, sync: bool = False, calibrate: Calibrate | None = None
) -> None:
    """Give the model a trial's guard, precision, norm and rounding, in place."""
    if config.train.guard:
        add_guard(model)
    wide = config.train.precision == "float64"
    if wide:  # first, so that what is folded into the norms is not rounded to float32
        model.double().register_forward_pre_hook(lambda _, inputs: widened(inputs))
    apply_norm(model, config.norm, sync=sync, calibrate=calibrate)
    if wide:
        model.double()  # any new layers
    if config.train.rounds:
        add_rounding(model, config.train)


def widened(tensors: Any) -> Any:
    """Any nest of tensors, with its floating-point ones in float64."""
    return tree_map_only(Tensor, lambda x: x.double() if torch.is_floating_point(x) else x, tensors)
