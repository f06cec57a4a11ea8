"""The optimizer, and the learning rate as a function of the step alone."""

import math

import torch
from torch import nn

from trimnorm.study.schema import TrainConfig

STEP_DECAY = 0.1


def build_optimizer(model: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    """Every parameter group keeps its own `peak_lr`, which the schedule scales."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trainable, "peak_lr": train.lr}]
    if train.optimizer == "adamw":
        return torch.optim.AdamW(
            groups, train.lr, betas=(train.momentum, 0.999), weight_decay=train.weight_decay
        )
    return torch.optim.SGD(groups, train.lr, train.momentum, weight_decay=train.weight_decay)


def lr_factor(train: TrainConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate for the step that follows `step` finished ones."""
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
