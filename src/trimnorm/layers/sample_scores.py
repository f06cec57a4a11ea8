"""How far out of scale a sample is. The guard and the inspector both go by this.

    centre    for each channel, the median over samples of the sample's mean
    size      the root mean square of x − centre, with each NaN and inf counted as the centre
    typical   the median size
    spread    the deviation of x within its channels; for a table's row, across them

Medians, since a few equal outliers hide each other from a mean and a deviation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trimnorm.kernels.route import can_branch_on

DEFAULT_LIMIT = 6.0
FEWEST_SAMPLES = 16  # to judge by
# Of the typical size. Smaller loses a class that is rightly loud; larger lets a fault do harm.
SHRUNK_SIZE = 2.0
_WILD_SHRUNK_SIZE = 1.5  # beyond `limit`² a sample is hardly sound, and may be one of many
# One channel is held to a looser bound than a whole sample, since a column may have heavy tails.
_CHANNEL_QUANTILE = 0.9
LONG = 16  # values in a channel, from which chance alone hardly ever leaves a sample flat
_FEWEST_VARYING = 8  # values in a typical sample, for a flat one to mean anything
# The lower half of the spreads halves at their lower quartile. So many halvings leave 1 in 10⁶.
_HALVINGS = 20


class Moments(NamedTuple):
    """Of each sample's finite values, as (N, C) tensors. Where it has none, all three are 0."""

    mean: Tensor
    deviation: Tensor
    finite_share: Tensor


class Usual(NamedTuple):
    """What samples are like. A size of 0 is not known, and nothing is held to it."""

    centre: Tensor  # (C,)
    typical: Tensor  # ()
    channel_size: Tensor  # (C,): that nine in ten samples stay within


class Scores(NamedTuple):
    size: Tensor  # (N,): over the typical one; 0 while that is not known
    too_large: Tensor  # (N,)
    not_finite: Tensor  # (N,)
    shrink: Tensor  # (N, C): what to multiply x − centre by; exactly 1 where it is in scale
    wild_offset: Tensor  # (N, C): its mean less the centre, beyond `limit`² typical sizes; else 0


class UsualSpread(NamedTuple):
    typical: Tensor  # (): 0 if it is not known, or says nothing
    by_chance: Tensor  # (): how small a share of that a short sample's may be, and still be sound


def measure(samples: Tensor | Sequence[Tensor]) -> Moments:
    """Of a batch (N, C, ...), or of a list of samples (C, ...) that may differ in size."""
    if not isinstance(samples, Tensor):
        each = [measure(sample[None]) for sample in samples]
        return Moments(*(torch.cat(parts) for parts in zip(*each, strict=True)))
    x = samples.detach().to(torch.promote_types(samples.dtype, torch.float32))
    x = x.flatten(2) if x.dim() > 2 else x.unsqueeze(2)
    if not can_branch_on(x):
        return _careful_moments(x)
    x = x.contiguous()  # the CPU is slow to reduce over anything but the last dimension in memory
    mean = x.mean(2)
    deviation = torch.linalg.vector_norm(x - mean.unsqueeze(2), dim=2) / math.sqrt(x.shape[2])
    moments = Moments(mean, deviation, torch.ones_like(mean))
    if not (sound := deviation.isfinite().all(1)).all():
        for quick, careful in zip(moments, _careful_moments(x[~sound]), strict=True):
            quick[~sound] = careful
    return moments


def usual_of(moments: Moments, fewest: int = FEWEST_SAMPLES) -> Usual:
    """Blank samples have no say in the sizes, or a blank majority would wipe out the rest."""
    centre = _quantile(moments.mean, moments.finite_share > 0, 0.5, fewest=1)
    sizes = _channel_sizes(moments, centre)
    varies = sizes > 8 * torch.finfo(sizes.dtype).eps * centre.abs()  # by more than rounding
    size = _root_mean_square(sizes)
    typical = _quantile(size, varies.any(1), 0.5, fewest)
    # Unlike a median, this quantile would fall among the bad samples once they are a tenth.
    counted = varies & (size <= DEFAULT_LIMIT * typical).unsqueeze(1)
    return Usual(centre, typical, _quantile(sizes, counted, _CHANNEL_QUANTILE, FEWEST_SAMPLES))


def score(moments: Moments, usual: Usual, limit: float) -> Scores:
    """A sample is too large beyond `limit` typical sizes, or with a channel beyond `limit`² of its.

    The second rule finds a fault in a column of small units, which the largest column would hide.
    In a sample that is too large, a channel of ordinary size is kept as it is, and the others lose
    the benefit of the doubt: they are held to `limit`.
    """
    sizes = _channel_sizes(moments, usual.centre)
    size = _root_mean_square(sizes)
    wild = size > limit * limit * usual.typical
    target = torch.where(wild, _WILD_SHRUNK_SIZE, SHRUNK_SIZE)
    shrink = _shrink(size, usual.typical, limit, target).unsqueeze(1)
    too_large = ((shrink < 1) | (_shrink(sizes, usual.channel_size, limit * limit) < 1)).any(1)
    each = _shrink(sizes * shrink, usual.channel_size, limit)
    shrink = torch.where(too_large.unsqueeze(1) & (sizes > usual.channel_size), shrink * each, 1)
    relative = torch.where(usual.typical > 0, size / usual.typical, 0)
    offset = torch.where(wild.unsqueeze(1) & (usual.typical > 0), moments.mean - usual.centre, 0)
    return Scores(relative, (shrink < 1).any(1), (moments.finite_share < 1).any(1), shrink, offset)


def pooled(moments: Moments) -> Moments:
    """As if each sample were one channel."""
    mean, deviation, share = (part.double() for part in moments)
    weight = share / share.sum(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    joint = (weight * mean).sum(1, keepdim=True)
    variance = (weight * (deviation.square() + (mean - joint).square())).sum(1, keepdim=True)
    parts = joint, variance.sqrt(), share.mean(1, keepdim=True)
    return Moments(*(part.to(moments.mean.dtype) for part in parts))


def usual_spread_of(moments: Moments, length: Tensor, centre: Tensor, fewest: int) -> UsualSpread:
    """`length` is each sample's number of values in one channel.

    How flat a short row can be by chance depends on how many of its columns really count, so it is
    read off the data. Rows of a few flags or scores are often quite flat, and are not judged.
    """
    spread, counted = _spread(moments, length), moments.finite_share.any(1)
    varying = ((moments.mean != centre) | (moments.deviation > 0)).sum(1) * length
    telling = _quantile(varying, counted, 0.5, fewest) >= _FEWEST_VARYING
    median, quartile = (_quantile(spread, counted, share, fewest) for share in (0.5, 0.25))
    return UsualSpread(median * telling, (quartile / median).nan_to_num() ** _HALVINGS)


def score_spread(moments: Moments, length: Tensor, usual: UsualSpread) -> tuple[Tensor, Tensor]:
    """Each sample's spread over the typical one, and whether that is too small.

    Its size would not tell: normalised, a black image lies at an ordinary distance from the centre.
    """
    relative = _spread(moments, length) / usual.typical
    bound = torch.where(length >= LONG, 1, usual.by_chance).clamp(max=1 / DEFAULT_LIMIT)
    return relative, (relative < bound) & (usual.typical > 0)


def _spread(moments: Moments, length: Tensor) -> Tensor:
    across = pooled(moments).deviation.squeeze(1)
    return torch.where(length > 1, _root_mean_square(moments.deviation), across)


def _shrink(size: Tensor, usual: Tensor, limit: float, to: Tensor | float = SHRUNK_SIZE) -> Tensor:
    return torch.where((size > limit * usual) & (usual > 0), to * usual / size, 1)


def _careful_moments(x: Tensor) -> Moments:
    """For (N, C, S) that may hold anything. In units of the largest value no sum overflows."""
    finite = x.abs() < math.inf
    x = torch.where(finite, x, 0)
    unit = _largest(x)
    x = x / unit
    count = finite.sum(2, dtype=torch.int32)
    mean = x.sum(2) / count.clamp(min=1)
    squares = torch.linalg.vector_norm(torch.where(finite, x - mean.unsqueeze(2), 0), dim=2)
    deviation = squares / count.clamp(min=1).to(x.dtype).sqrt()
    share = count.to(x.dtype) / x.shape[2]
    # Of over 2²⁴ values, one that is missing would round away.
    share = torch.where(count < x.shape[2], share.clamp(max=1 - 2**-23), 1)
    return Moments(mean * unit.squeeze(2), deviation * unit.squeeze(2), share)


def _channel_sizes(moments: Moments, centre: Tensor) -> Tensor:
    offset = (moments.mean - centre).abs()
    unit = torch.maximum(offset, moments.deviation).clamp(min=torch.finfo(torch.float32).tiny)
    squares = (offset / unit).square() + (moments.deviation / unit).square()
    return (squares * moments.finite_share).sqrt() * unit


def _root_mean_square(values: Tensor) -> Tensor:
    unit = _largest(values)
    return (values / unit).square().mean(1).sqrt() * unit.squeeze(1)


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)


def _quantile(values: Tensor, counted: Tensor, share: float, fewest: int) -> Tensor:
    """Down the first dimension, of the counted values; 0 where there are too few.

    By sorting: on a GPU, torch's median counts as not deterministic.
    """
    count = counted.sum(0, keepdim=True)
    rank = (share * (count - 1).clamp(min=0)).long()
    found = torch.where(counted, values, math.inf).sort(0).values.gather(0, rank)
    return torch.where(count >= fewest, found, 0).squeeze(0)
