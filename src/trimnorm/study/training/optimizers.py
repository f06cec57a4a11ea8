"""The optimizer, and the learning rate as a function of the step alone."""

import math

import torch
from torch import nn

from trimnorm.layers.base import FilteredNorm
from trimnorm.study.arms.gains import gamma_options
from trimnorm.study.arms.rounding import gamma_of
from trimnorm.study.schema import Json, TrainConfig

STEP_DECAY = 0.1
ADAM_EPS = 1e-8


def build_optimizer(model: nn.Module, train: TrainConfig, gain: float) -> torch.optim.Optimizer:
    """Build a trial's optimizer. Each parameter group keeps a `peak_lr` for the schedule to scale.

    With a `gain` (see `Scaling`), the γ of our layers get a group of their own.
    """
    options = {"lr": train.lr, "weight_decay": train.weight_decay}
    if train.optimizer == "adamw":
        options["eps"] = ADAM_EPS
    ours = [layer for layer in model.modules() if isinstance(layer, FilteredNorm)]
    gammas = {id(gamma_of(layer)) for layer in ours} if gain != 1 else set()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[Json] = [{"params": [p for p in trainable if id(p) not in gammas], **options}]
    if gammas:
        own = [parameter for parameter in trainable if id(parameter) in gammas]
        groups.append({"params": own, **gamma_options(options, gain)})
    for group in groups:
        group["peak_lr"] = group["lr"]
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(train.momentum, 0.999))
    return torch.optim.SGD(groups, momentum=train.momentum)


def lr_factor(train: TrainConfig, step: int, total_steps: int) -> float:
    """Return the share of the peak rate for the step that follows `step` finished ones."""
    if step < train.warmup_steps:
        return (step + 1) / train.warmup_steps
    done = (step - train.warmup_steps) / (total_steps - train.warmup_steps)
    match train.schedule:
        case "constant":
            return 1.0
        case "linear":
            return 1.0 - done
        case "cosine":
            return (1.0 + math.cos(math.pi * done)) / 2
        case "step":
            return STEP_DECAY ** sum(step >= round(at * total_steps) for at in train.decay_at)
