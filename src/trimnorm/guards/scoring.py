"""How far out of scale a sample is. `SampleGuard` and the inspector both judge by this.

Each channel (a table's column) has a centre and a scale, and a sample's *distance* in a channel
is the root mean square of x − centre, in scales. NaN, inf and zero are gaps: they are at distance
0, and have no say in a scale. A sample is too large if it is far out in one channel, or fairly
far out in most of them. Both limits lie beyond the data's own tail, since a sound heavy tail is
continuous, while a fault stands apart beyond an empty stretch.

Nothing here reads a value on the host, so it runs on any device without waiting for it.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trimnorm.kernels.route import can_branch_on

DEFAULT_LIMIT = 6.0
FEWEST_SAMPLES = 16  # to judge by
SIZE_BINS, _BIN_WIDTH = 32, 0.25  # of the histogram of the samples' log sizes
_WELL_KNOWN = 64  # values; with fewer, a channel's limits widen in proportion
_MEMORY = 4096  # values that a centre and a scale are averaged over
_PATIENCE = 8  # updates in a row that must disagree with a channel before it starts afresh


class Moments(NamedTuple):
    """Each sample's finite values in each channel, as (N, C) tensors."""

    mean: Tensor  # not finite where the channel has no finite value
    std: Tensor | None  # None for a table, whose channels hold one value each


class Baseline(NamedTuple):
    """What sound samples are like. The first six fields have a value for each channel."""

    centre: Tensor
    inverse_scale: Tensor  # 0 while the scale is not known, which puts every value at distance 0
    bound: Tensor  # the distance beyond which a value is a fault
    reach: Tensor  # the furthest from the centre that a sound value has been, in the data's units
    seen: Tensor  # values that the scale was learnt from, up to _MEMORY
    support: Tensor  # recent updates that agreed with all this, less those that did not
    log_size_bound: Tensor  # (): the log size beyond which a whole sample is a fault
    size_counts: Tensor  # (SIZE_BINS,): the histogram of recent log sizes


class Scores(NamedTuple):
    """The verdict on N samples. One is too large if any channel of it is `outside`."""

    distance: Tensor  # (N, C), in scales; the channel to blame is the largest that is outside
    outside: Tensor  # (N, C): the channels that the guard shrinks
    oversized: Tensor  # (N,): too large as a whole, and not only in single channels


def measure(x: Tensor) -> Moments:
    """Summarise a batch (N, C, ...) that may hold anything, in float32 or float64."""
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    if x.dim() == 2:
        return Moments(x, None)
    x = x.flatten(2)
    if can_branch_on(x):  # the usual batch is finite, and needs a third of the passes
        x = x.contiguous()  # the CPU is slow to reduce over any but the last dimension in memory
        mean = x.mean(2)
        std = torch.linalg.vector_norm(x - mean[..., None], dim=2) / math.sqrt(x.shape[2])
        if not (finite := std.isfinite().all(1)).all():
            mean[~finite], std[~finite] = _finite_moments(x[~finite])
        return Moments(mean, std)
    return Moments(*_finite_moments(x))


def score(moments: Moments, baseline: Baseline) -> Scores:
    """Judge samples by a baseline, of which only the bounds, centre and scale are read."""
    distance = _deviation(moments, baseline.centre) * baseline.inverse_scale
    table = moments.std is None
    oversized = _log_size(distance, table=table) > baseline.log_size_bound
    # In a sample that is too large as a whole, only channels of an ordinary size are left alone.
    outside = distance > torch.where(oversized[:, None], 1 if table else 2, baseline.bound)
    return Scores(distance, outside, oversized)


def learn(
    moments: Moments, previous: Baseline | None = None, limit: float = DEFAULT_LIMIT
) -> Baseline:
    """Return the baseline of some samples, or `previous` updated with them.

    Faults must be under a quarter of a table's values, or under half of other samples. A column
    gets the wider benefit of the doubt since a sound one may well hold two distant clusters.
    """
    mean, std = moments
    table = std is None
    bulk = 0.75 if table else 0.5
    old = previous or empty_baseline(mean)
    limit = min(limit, 1e9)  # so that all stays finite

    # A channel's samples vote on what is known of it. Lasting disagreement starts it afresh.
    distance, outside, oversized = score(moments, old)
    overruled = oversized.sum() > (1 - bulk) * (distance > 0).any(1).sum()
    skipped = (oversized & ~overruled)[:, None]
    judged = ((distance > 0) & ~skipped).sum(0)
    rejected = (outside & ~skipped).sum(0) > (1 - bulk) * judged
    mean = torch.where(skipped | ~mean.isfinite(), math.nan, mean)
    median = _quantile(mean, 0.5)
    deviation = _deviation(Moments(mean, std), median)
    if not table:  # a flat channel differs from its like by rounding alone, which is no scale
        deviation = torch.where(deviation > 1e-6 * median.abs(), deviation, 0)
    spread = _quantile(torch.where(deviation > 0, deviation, math.nan), bulk)
    count = (deviation > 0).sum(0).to(mean.dtype)
    known = old.inverse_scale > 0
    change, tolerance = spread * old.inverse_scale, limit * _doubt(count)
    overruled |= 2 * (2 * change > tolerance).sum() > known.sum()  # most channels have swollen
    # With half its values 0, a column's median jumps between 0 and the rest, and its spread with
    # it. An average of the two would fit neither, so such an update disagrees too.
    grown = overruled | rejected | (change > tolerance)
    shrunk = known & (change * tolerance < 1)
    agreement = torch.where(count > 0, (count / FEWEST_SAMPLES).clamp(min=1), 0)
    support = old.support + torch.where(grown | shrunk, -1, agreement)
    afresh = (support < 0) | ~known
    support = torch.where(afresh, agreement, support).clamp(max=_PATIENCE)

    # The centre and the scale are averages over updates, so what fills a gap settles.
    count = torch.where((grown | shrunk) & ~afresh, 0, count)
    total = count + torch.where(afresh, 0, old.seen)
    weight = torch.where(afresh, 1, count / total)
    centre = old.centre + weight * (median - old.centre).nan_to_num(0)
    inverse_scale = old.inverse_scale ** (1 - weight) * spread.nan_to_num(math.inf) ** -weight

    distance = _deviation(moments, centre) * inverse_scale
    log_size = _log_size(distance, table=table)
    edges = _BIN_WIDTH * torch.arange(1, SIZE_BINS + 1, device=mean.device, dtype=mean.dtype)
    counted = (distance > 0).any(1) & ~(overruled & ~afresh.all())
    within = ((log_size[:, None] < edges) & counted[:, None]).sum(0).to(mean.dtype)
    fading = (4 * _MEMORY / old.size_counts.sum()).clamp(max=1)
    size_counts = fading * old.size_counts + within.diff(prepend=within.new_zeros(1))

    # The sizes' tail ends at the first two empty bins past the bulk, or a clear dip. The bound
    # lies as far again beyond, and further while a table's few rows leave bins empty by chance.
    # A row's values scatter about their scales, so even a fault raises their mean but little.
    least = math.log(limit) * (0.4 if table else 1)
    first = _BIN_WIDTH * math.floor(least / _BIN_WIDTH)
    after = torch.cat([size_counts[1:], size_counts.new_zeros(3)])
    depth = 4 if table else 2  # rows often come in groups, which make a sound tail lumpy
    dips = depth * size_counts + 4 < after.unfold(0, 3, 1).amax(1)
    dips |= size_counts + after[:-2] < 0.5
    ends = dips & (size_counts.cumsum(0) >= bulk * size_counts.sum()) & (edges >= least / 2)
    tail = torch.where(ends, edges, edges[-1]).amin() - first + _BIN_WIDTH
    if table:
        tail = tail * _doubt(size_counts.sum() / 16).sqrt()
    few = _doubt(size_counts.sum() * (_WELL_KNOWN / FEWEST_SAMPLES))
    log_size_bound = least + (2 * tail - 4 * _BIN_WIDTH).clamp(min=0) + few.log()

    # The reach climbs a channel's tail, as long as each step stays within the bound so far. The
    # longer that tail, the longer the next step may be. A run of bad batches is no such tail.
    distance = torch.where((log_size[:, None] > log_size_bound) | (grown & ~afresh), 0, distance)
    reach = (torch.where(afresh & shrunk, 0, old.reach) * inverse_scale).clamp(min=1)
    doubt = _doubt(total)
    for _ in range(3):
        bound = reach * (2 * reach).clamp(limit, limit**2) * doubt
        reach = reach.maximum(torch.where(distance <= bound, distance, 0).amax(0))
    bound = reach * (2 * reach).clamp(limit, limit**2) * doubt
    reach = torch.where(inverse_scale > 0, reach / inverse_scale, 0)
    seen = total.clamp(max=_MEMORY)
    return Baseline(centre, inverse_scale, bound, reach, seen, support, log_size_bound, size_counts)


def empty_baseline(like: Tensor) -> Baseline:
    """A baseline that knows nothing, for samples `like` (N, C): it finds none too large."""
    channels = like.new_zeros(6, like.shape[1])
    return Baseline._make([*channels, like.new_zeros(()), like.new_zeros(SIZE_BINS)])


def _finite_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation of the finite values, in units of the largest lest sums overflow."""
    cleaned = x.nan_to_num(0, 0, 0)
    finite = cleaned == x
    unit = cleaned.abs().amax(2).clamp(min=torch.finfo(torch.float32).tiny)
    x = cleaned / unit[..., None]
    count = finite.sum(2, dtype=x.dtype)
    mean = x.sum(2) / count
    norm = torch.linalg.vector_norm((x - mean[..., None]) * finite, dim=2)
    return mean * unit, norm / count.sqrt() * unit


def _deviation(moments: Moments, centre: Tensor) -> Tensor:
    """The root mean square of x − centre in each channel, or 0 for a gap."""
    mean, std = moments
    if std is None:
        value = mean.nan_to_num(0, 0, 0)
        return ((value - centre) * value.sign()).abs()
    deviation = ((mean - centre).square() + std.square()).sqrt()  # ONNX has no hypot
    return (deviation * (mean.abs() + std).sign()).nan_to_num(0)


def _log_size(distance: Tensor, *, table: bool) -> Tensor:
    """The log of each sample's size, which is the root mean square of its distances.

    In a table, any one value may be far out. So a row's size is the geometric mean of its
    distances, each taken as at least 1, without the furthest.
    """
    count = distance.sign().sum(1)
    if not table:
        return (distance.square().sum(1) / count.clamp(min=1)).log() / 2
    logs = distance.clamp(min=1).log()
    return (logs.sum(1) - logs.amax(1)) / (count - 1).clamp(min=2)


def _doubt(count: Tensor) -> Tensor:
    """The factor by which a limit widens when it was learnt from only `count` values."""
    return (_WELL_KNOWN / count.clamp(min=1)).clamp(min=1)


def _quantile(values: Tensor, share: float) -> Tensor:
    """A quantile of each column's values that are not NaN; NaN where there are none.

    By sorting, since torch's median counts as not deterministic on a GPU.
    """
    rank = (share * ((values == values).sum(0, keepdim=True) - 1)).clamp(min=0).long()
    if can_branch_on(values):  # NumPy's sort is several times faster than torch's
        ordered = torch.from_numpy(np.sort(values.numpy(), 0))
    else:
        ordered = values.sort(0).values
    return ordered.gather(0, rank)[0]
