"""Filtered batch norm as a function."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.kernels import checks, route
from trimnorm.kernels.activations import activate
from trimnorm.kernels.contract import Inputs, Running

__all__ = ["filtered_batch_norm"]


def filtered_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    threshold: float | None = 4.0,
    target_mean: float = 0.0,
    target_std: float = 1.0,
    variance_floor: float = 0.01,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Apply batch normalisation, leaving outliers out of the batch's statistics.

    This is the function behind `FilteredBatchNorm2d`. Its positional arguments are those of
    `torch.nn.functional.batch_norm`.

    Args:
        x: The input, of shape (N, C, ...).
        running_mean: Of shape (C,), with the target folded in as a layer stores it. Training
            updates it in place. Both running statistics may be None in training.
        running_var: As `running_mean`.
        weight: The scale γ, of shape (C,).
        bias: The shift β, of shape (C,).
        training: Use the batch's statistics instead of the running ones.
        momentum: The batch's share in the updated running statistics.
        eps: Added to the variance. Pass the plain value, not a layer's folded `eps`.
        threshold: Values further than this many standard deviations from their channel's mean are
            left out of the statistics. None turns filtering off.
        target_mean: The mean of the normalised values, before γ and β.
        target_std: Their standard deviation.
        variance_floor: The filtered variance is at least this share of the unfiltered one.
        activation: The name of an activation to apply last, such as "relu".
        residual: A tensor of the shape of `x`, added before the activation.

    Returns:
        `activation(norm(x) + residual)`, in the shape of `x`.

    Examples:
        >>> x = torch.randn(32, 8, 4, 4)
        >>> y = trimnorm.functional.filtered_batch_norm(x, None, None, training=True)
    """
    settings = checks.checked_settings(
        threshold, eps, target_mean, target_std, variance_floor, activation
    )
    checks.check_tensors(
        x, residual, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    running = None
    if running_mean is not None and running_var is not None:
        running = Running(running_mean, running_var, momentum)
    elif running_mean is not None or running_var is not None or not training:
        raise UserError("pass both running_mean and running_var, or with training=True neither")

    if not training:
        folded_eps = settings.eps / settings.target_std**2
        z = F.batch_norm(x, running_mean, running_var, weight, bias, False, 0.0, folded_eps)
        return activate(z, residual, activation)

    if running is not None:
        checks.number("momentum", momentum)
    checks.check_batch(x, settings)
    if not torch.compiler.is_compiling() and x.numel():
        checks.warn_if_nothing_can_be_filtered(x.numel() // x.shape[1], settings.threshold)
    return route.normalise(Inputs(x, weight, bias, residual), settings, running)[0]
