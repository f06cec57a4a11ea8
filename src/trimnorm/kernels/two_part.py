"""`channels` without float64: a mean is the nearest float32 plus the rest.

Here `moments` is a (4, C) tensor: count, mean, its rest, and the deviation, which unlike the
variance cannot overflow. `stats` is float32, and ends in four more rows: the rest and the
deviation of all values, and the same of the kept ones, before the floor.
"""

import math

import torch
from torch import Tensor

from trimnorm.kernels import channels, contract
from trimnorm.kernels.contract import Settings

ALL_REST, ALL_STD, REST, STD, STAT_ROWS = range(contract.STAT_ROWS, contract.STAT_ROWS + 5)
RESTS = {contract.ALL_MEAN: ALL_REST, contract.MEAN: REST}


def moments_of(count: Tensor, centre: Tensor, drift: Tensor, std: Tensor) -> Tensor:
    """Stack moments whose mean is `centre` + `drift`. Parts stay in front, for `join`."""
    mean = centre + drift
    return torch.stack([count, mean, centre - mean + drift, std], -2)


def join(parts: Tensor) -> Tensor:
    """The moments of a whole from its parts' moments, (parts, 4, C)."""
    counts, means, rests, stds = parts.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    centre = means.gather(0, counts.argmax(0, keepdim=True))[0]
    gaps = means - centre + rests
    drift = (shares * gaps).sum(0)
    terms = torch.stack([stds, gaps - drift]) * shares.sqrt()
    largest = terms.abs().amax((0, 1)).clamp(min=torch.finfo(parts.dtype).tiny)
    return moments_of(count, centre, drift, largest * (terms / largest).square().sum((0, 1)).sqrt())


def bounds(moments: Tensor, settings: Settings) -> Tensor:
    """μ ∓ T·√(v + eps), rounded inward."""
    _, mean, rest, std = moments
    reach = settings.threshold * padded(std, settings)
    gaps = torch.stack([rest - reach, rest + reach])
    nearest = mean + gaps
    return inward(nearest, nearest - mean - gaps)


def padded(std: Tensor, settings: Settings) -> Tensor:
    """√(v + eps)."""
    return torch.hypot(std, torch.full_like(std, math.sqrt(settings.eps)))


def inward(nearest: Tensor, error: Tensor) -> Tensor:
    """Bounds that keep just what the exact ones keep, from the nearest and how far above it is."""
    within = torch.full_like(nearest, math.inf)
    within[1].neg_()
    return torch.where(error * within < 0, torch.nextafter(nearest, within), nearest)


def settle(everything: Tensor, kept: Tensor, limits: Tensor, settings: Settings) -> Tensor:
    everything, kept = (torch.cat([m[:2], m[3:].square(), m[2:]]) for m in (everything, kept))
    return channels.settle(everything, kept, limits, settings)
