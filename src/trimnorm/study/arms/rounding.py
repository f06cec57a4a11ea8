"""Narrow number formats in training: round the activations that leave each norm."""

from typing import Any

import torch
from torch import Tensor, nn

from trimnorm.errors import UserError
from trimnorm.formats import Format, get_format, round_to
from trimnorm.study.arms.replacements import add_after, norm_layers, per_channel
from trimnorm.study.schema import TrainConfig


class Rounding(nn.Module):
    """Rounds its input, then applies any γ and β that it has taken over from the norm.

    Overflow saturates, as in low-precision training: a NaN would end the trial and tell nothing.
    """

    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, format: str, gradients: bool) -> None:
        super().__init__()
        self.format, self.gradients = get_format(format), gradients
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        y = round_to(x, self.format, saturate=True)
        if self.gradients:
            y = _RoundGradient.apply(y, self.format)
        if self.weight is not None:
            y = y * per_channel(self.weight, y)
        return y if self.bias is None else y + per_channel(self.bias, y)


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, format: Format) -> Tensor:
        ctx.format = format
        return x.clone()  # an in-place activation may follow

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # An overflow stays one, so that a gradient scaler sees it.
        rounded = round_to(gradient, ctx.format, saturate=True)
        return torch.where(gradient.isfinite(), rounded, gradient), None


def add_rounding(model: nn.Module, train: TrainConfig) -> None:
    """Follow each norm by a `Rounding` to the trial's `activation_format`."""
    norms = norm_layers(model)
    if not norms:
        raise UserError(
            "activation_format rounds what leaves a model's norms, and this one has none; "
            "choose a model with nn.BatchNorm layers"
        )
    if train.round_gradients and get_format(train.activation_format).is_integer:
        raise UserError(
            f"round_gradients in {train.activation_format} would make every gradient below 0.5 "
            "zero, since nothing is scaled; remove round_gradients, or choose a float format"
        )
    for norm in norms.values():
        rounding = Rounding(train.activation_format, train.round_gradients)
        if train.round_before_affine:
            for name in ("weight", "bias"):
                rounding.register_parameter(name, getattr(norm, name, None))
                norm.register_parameter(name, None)
        add_after(norm, "rounding", rounding, first=train.round_before_affine)


def gamma_of(norm: nn.Module) -> Tensor | None:
    """Return a norm's γ, which its `Rounding` may have taken over."""
    holders = [norm, *(part for part in norm.modules() if isinstance(part, Rounding))]
    gammas = (getattr(holder, "weight", None) for holder in holders)
    return next((gamma for gamma in gammas if gamma is not None), None)
