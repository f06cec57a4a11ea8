"""What `SampleGuard` makes of a sample that is too large or not finite."""

import torch
from torch import Tensor

from trimnorm.guards.scoring import Baseline, Scores
from trimnorm.kernels.route import can_branch_on


def repair(
    x: Tensor, finite: Tensor, mean: Tensor, scores: Scores, baseline: Baseline, limit: float
) -> Tensor:
    """Put the centre in place of NaN and inf, and shrink the channels that are `outside`.

    `x` is (N, C, ...), `finite` says which of its values are, and `mean` is from its `Moments`.
    """
    x = torch.where(finite, x, _per_channel(baseline.centre, x).to(x.dtype))
    if not can_branch_on(x):
        return _shrink(x, finite, mean, scores, baseline, limit)
    if not (rows := scores.outside.any(1)).any():
        return x
    own = Scores(*(part[rows] for part in scores))
    return x.index_put((rows,), _shrink(x[rows], finite[rows], mean[rows], own, baseline, limit))


def _shrink(
    x: Tensor, finite: Tensor, mean: Tensor, scores: Scores, baseline: Baseline, limit: float
) -> Tensor:
    distance, outside, oversized = scores
    centre = baseline.centre
    if x.dim() == 2:  # to two scales, or to one where the whole row is at fault
        factor = torch.where(oversized, 1.0, 2.0)[:, None] / distance.clamp(min=1)
        return torch.where(outside, (centre + (x - centre) * factor).to(x.dtype), x)

    # To twice the typical size, so that a rightly loud sample stays loud. One beyond limit² is
    # hardly sound, and is off centre too if it is an image that was never rescaled.
    size = torch.where(oversized[:, None], distance.square().mean(1, keepdim=True).sqrt(), distance)
    wild = size > limit * limit
    factor = torch.where(wild, 1.5, 2.0) / size.clamp(min=2)
    origin = torch.where(wild & outside, mean, centre)
    # Where one value makes all of a channel's size, shrinking alone would leave a tall spike.
    most = _per_channel(limit / baseline.inverse_scale, x)
    offset = (x - _per_channel(origin, x)).nan_to_num() * _per_channel(factor, x)
    shrunk = (_per_channel(centre, x) + offset.clamp(-most, most)).to(x.dtype)
    return torch.where(finite & _per_channel(outside, x), shrunk, x)


def _per_channel(figure: Tensor, x: Tensor) -> Tensor:
    """View a figure whose last dimension is the channels so that it broadcasts over `x`."""
    return figure.view(*figure.shape, *[1] * (x.dim() - 2))
