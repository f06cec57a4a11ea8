"""The method's arithmetic on per-channel numbers, in plain torch.

`moments` is always a (3, C) tensor: count, mean and biased variance; all 0 for no values.
"""

import math

import torch
from torch import Tensor

from trimnorm.kernels import contract
from trimnorm.kernels.contract import Running, Settings


def bounds(moments: Tensor, settings: Settings) -> Tensor:
    """μ ∓ T·√(v + eps), as a (2, C) tensor. Detached: the mask is a constant to autograd."""
    _, mean, var = moments.detach()
    reach = settings.threshold * torch.sqrt(var + settings.eps)
    return torch.stack([mean - reach, mean + reach])


def settle(everything: Tensor, kept: Tensor, limits: Tensor, settings: Settings) -> Tensor:
    """Apply the edge rules and the floor, and return `stats`. Further rows go to its end."""
    has_spread = (kept[0] >= 2) & (kept[2] >= settings.eps)
    low = torch.where(has_spread, limits[0], -math.inf)
    high = torch.where(has_spread, limits[1], math.inf)
    count, mean, var, *more = torch.where(has_spread, kept, everything)
    if settings.variance_floor:
        var = torch.maximum(var, settings.variance_floor * everything[2])
    return torch.stack([low, high, *everything[:3], count, mean, var, *everything[3:], *more])


def join(parts: Tensor) -> Tensor:
    """The moments of a whole from its parts' moments, (parts, 3, C)."""
    counts, means, variances = parts.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return torch.stack([count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)])


def update_running(running: Running, stats: Tensor, settings: Settings) -> None:
    """Average μ′ and v′·k/(k − 1) into the folded buffers, where the result is finite."""
    stats = stats.detach()
    momentum, gain = running.momentum, settings.target_std**2

    def folded_offset(stored_var: Tensor) -> Tensor:
        return settings.target_mean * torch.sqrt(stored_var.to(stats.dtype) + settings.eps / gain)

    unbiased = stats[contract.VAR] * stats[contract.KEPT] / (stats[contract.KEPT] - 1)
    var = (1 - momentum) * running.var.to(stats.dtype) + momentum * unbiased / gain
    var = var.to(running.var.dtype)
    unfolded = running.mean + folded_offset(running.var)
    mean = (1 - momentum) * unfolded + momentum * stats[contract.MEAN]
    mean = (mean - folded_offset(var)).to(running.mean.dtype)
    usable = mean.isfinite() & var.isfinite() & (stats[contract.KEPT] > 1)
    running.mean.copy_(torch.where(usable, mean, running.mean))
    running.var.copy_(torch.where(usable, var, running.var))


def tally_step(stats: Tensor) -> Tensor:
    """What this step adds to the tally; nothing for an empty batch."""
    stats = stats.detach()
    dropped = (stats[contract.COUNT] - stats[contract.KEPT]) / stats[contract.COUNT].clamp(min=1)
    collapsed = stats[contract.VAR] < contract.COLLAPSE_RATIO * stats[contract.ALL_VAR]
    return torch.stack([stats[contract.COUNT].clamp(max=1), dropped, collapsed.to(stats.dtype)])


def track(stats: Tensor, settings: Settings, running: Running | None, tally: Tensor | None) -> None:
    if running is not None:
        update_running(running, stats, settings)
        if running.steps is not None:
            running.steps.add_(1)
    if tally is not None:
        tally.add_(tally_step(stats))


def parameter_gradients(
    sums: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Tensor | None, Tensor | None]:
    """∂L/∂γ = s·Σ g·x̂ + m·Σ g, and ∂L/∂β = Σ g."""
    grad_weight = settings.target_std * sums[1] + settings.target_mean * sums[0]
    return (
        None if weight is None else grad_weight.to(weight.dtype),
        None if bias is None else sums[0].to(bias.dtype, copy=True),
    )
