"""The twin and compensated arms, which separate σ's effect on the numbers from its effect on γ.

With Γ = γ·σ, the output γ·(σ·x̂ + m) + β is Γ·(x̂ + m/σ) + β. So in real arithmetic σ only changes
where Γ starts and how fast it learns, and both can be moved out of the layer or undone.
"""

from dataclasses import dataclass

import torch
from torch import nn

from trimnorm.errors import UserError
from trimnorm.layers.base import FilteredNorm
from trimnorm.study.schema import Json, NormConfig


@dataclass(frozen=True)
class Scaling:
    """An arm's mean and deviation. Its γ is `gain` times that of the layers that it mimics."""

    mean: float
    std: float
    gain: float = 1.0
    mimics: bool = False  # a layer at another σ, even where the gain comes to 1


def as_set(config: NormConfig) -> Scaling:
    """Return the scaling that an arm sets. A compensated arm mimics the layer at σ = 1."""
    mean, std = config.target_mean, config.target_std
    if config.compensate:
        return Scaling(mean * std, std, 1 / std, mimics=True)
    return Scaling(mean, std)


def as_twin(config: NormConfig) -> Scaling:
    """Return the scaling of a layer at σ = 1 that mimics the scaled one."""
    return Scaling(config.target_mean / config.target_std, 1.0, config.target_std, mimics=True)


def scale_gammas(model: nn.Module, gain: float, trained: set[nn.Module]) -> None:
    """Multiply each γ by `gain`, but not in `trained` layers: conversion kept their function."""
    fresh = {}
    for name, layer in model.named_modules():
        if isinstance(layer, FilteredNorm):
            if layer.weight is None:
                raise UserError(
                    f"a twin or compensated arm works through γ, and the norm {name!r} has none; "
                    "build it with affine=True"
                )
            if layer not in trained:
                fresh[id(layer.weight)] = layer.get_parameter("weight")
    with torch.no_grad():
        for gamma in fresh.values():
            gamma.mul_(gain)


def gamma_options(options: Json, gain: float) -> Json:
    """Return the optimizer's options under which gain·γ moves as γ would under the given ones."""
    lr, decay = options["lr"], options["weight_decay"]
    if "eps" in options:  # Adam's step does not depend on the gradient's size
        return {"lr": lr * gain, "weight_decay": decay / gain, "eps": options["eps"] / gain}
    return {"lr": lr * gain**2, "weight_decay": decay / gain**2}
