"""Find the inputs that are too large, too small or not finite, in one pass over the data.

Each sample is reduced to a few numbers for each channel. A batch's *summary* holds them as an
(N, C, 5) array of the mean, the deviation, the least and the largest value, and the number of
values. A table's summary is (N, C, 1): the values themselves. Summaries are scored as
`SampleGuard` scores samples, but against all the data, so the first batch is judged like any other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trimnorm.guards import scoring
from trimnorm.guards.samples import SampleGuard
from trimnorm.inspection.measure.layers import float_tensors
from trimnorm.inspection.measure.padding import Masks, match_input_mask
from trimnorm.inspection.measure.samples import Inputs, thumbnails
from trimnorm.inspection.record import Gap, GuardFigures, Reason, Screening, Suspect, json_number

MOST_NUMBERS = 1 << 14  # in one sample's summary; past this, the sample is taken as one channel
MOST_HELD = 1 << 16  # samples that are judged together
_HELD_NUMBERS, _FEWEST_HELD = 1 << 22, 512  # fewer are held if they are wide
THUMBNAILS_PER_REASON = 8
# A table marks missing values with NaN if one column has it in this share of the rows. Then any
# column with this many has gaps, and not faults.
GAP_SHARE, _FEWEST_GAPS = 0.05, 8
TOO_MANY = 0.25  # of a column's values; the guard takes so many for sound
_LONG = 16  # values in a channel, from which chance alone hardly ever leaves a sample flat
_FEWEST_LONG = 4  # images or traces to judge by; their sizes vary less than those of short rows
_FEWEST_VARYING = 8  # values in a typical sample, for a flat one to mean anything
_LIMIT = scoring.DEFAULT_LIMIT


class Channels(NamedTuple):
    """A summary's fields, each of shape (N, C)."""

    mean: Tensor  # this and the next are of the finite values
    std: Tensor
    low: Tensor  # this and the next are NaN if a value is
    high: Tensor
    length: Tensor

    @classmethod
    def of(cls, summary: Tensor) -> "Channels":
        if summary.shape[2] > 1:
            return cls(*summary.unbind(2))
        x = summary[..., 0]
        return cls(x, x.new_zeros(()).expand_as(x), x, x, x.new_ones(()).expand_as(x))

    def span(self) -> Tensor:
        """Return the distance from each sample's least value to its largest."""
        return self.high.amax(1) - self.low.amin(1)

    def nonfinite(self) -> Tensor:
        """Tell for each sample's channel whether it holds an inf or NaN outside the padding."""
        return ~(self.low.isfinite() & self.high.isfinite()) & (self.length > 0)


class Screener:
    """Finds the suspects in bounded memory, by judging up to `MOST_HELD` samples at a time.

    The usual values come from a fixed random sample of all the data so far, of the same size.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._channel_dim: int | None = None  # settled by the first batch
        self._pooled = False  # each sample is taken as one channel
        self._seen = self._count = 0  # all samples, and those that are held
        self._held = self._reference = np.empty((0, 0, 0))
        self._indices = np.empty(MOST_HELD, np.int64)
        self._ids: dict[int, str] = {}
        self._lots = np.empty(0)  # a random number for each row of the reference; the lowest stay
        self._suspects: list[Suspect] = []  # this and the next are of the samples no longer held
        self._isolated = 0
        self.thumbnails: dict[int, tuple[float, np.ndarray | None]] = {}  # with its span, by index

    def summarise(self, inputs: Inputs | None, masks: Masks) -> Tensor | None:
        """Return a batch's summary, on its device and without waiting, or None if not of floats."""
        if inputs is None:
            return None
        batches = [inputs] if isinstance(inputs, Tensor) else [image[None] for image in inputs]
        if len(list(float_tensors(batches))) < len(batches):
            return None
        if padded := match_input_mask(inputs, masks):
            self._channel_dim = 1 if padded.channel_dim == 1 else -1
            return _summary(padded.x.movedim(padded.channel_dim, 1), padded.real[:, None])
        if self._channel_dim is None:
            self._channel_dim = _find_channel_dim(self._model, batches[0].shape)
        summaries = []
        for x in batches:
            x = x.detach().movedim(self._channel_dim, 1) if x.dim() > 2 else x.detach()
            if x.dim() == 1 or x.shape[1] * (1 if x.dim() == 2 else 5) > MOST_NUMBERS:
                x, self._pooled = x.reshape(len(x), 1, -1), True
            summaries.append(_summary(x, None).to(batches[0].device))
        if len({summary.shape for summary in summaries}) > 1:  # grey images among colour ones
            summaries, self._pooled = [_pool(summary) for summary in summaries], True
        return torch.cat(summaries)

    def add(self, summary: np.ndarray, first: int, ids: Sequence[object] | None) -> None:
        """Take in a batch's summary, on the host. `first` is the index of its first sample."""
        if self._seen and summary.shape[1:] != self._held.shape[1:]:
            # A dimension that varies, as a sequence's length does, holds no channels.
            summary = _pool(torch.from_numpy(summary).double()).numpy()
            if self._held.shape[1:] != summary.shape[1:]:
                earlier = self._held[: self._count], self._reference
                held, self._reference = (_pool(torch.from_numpy(x)).numpy() for x in earlier)
                self._held = np.empty((MOST_HELD, *summary.shape[1:]))
                self._held[: self._count], self._pooled = held, True
        elif not self._seen:
            room = min(MOST_HELD, max(_FEWEST_HELD, _HELD_NUMBERS // summary[0].size))
            self._held = np.empty((room, *summary.shape[1:]))
            self._reference = self._held[:0]

        done = 0
        while done < len(summary):
            if self._count == len(self._held):
                self._suspects, screening = self.result()
                self._isolated = screening["isolated"]
                self._reference, self._lots = self._random_sample()
                self._count, self._ids = 0, {}
            size = min(len(summary) - done, len(self._held) - self._count)
            place = slice(self._count, self._count + size)
            self._held[place] = summary[done : done + size]
            self._indices[place] = np.arange(first + done, first + done + size)
            if ids is not None:
                self._ids.update((first + row, str(ids[row])) for row in range(done, done + size))
            self._count, self._seen, done = self._count + size, self._seen + size, done + size

    def draw_candidates(self, summary: np.ndarray, first: int, inputs: Inputs) -> None:
        """Keep thumbnails of the samples that are likeliest to prove suspect in the end.

        These are the ones whose values span the most, those that span the least, and some with NaN.
        """
        indices = [*self.thumbnails, *range(first, first + len(summary))]
        new_spans = Channels.of(torch.from_numpy(summary)).span().numpy()
        spans = np.concatenate([[span for span, _ in self.thumbnails.values()], new_spans])
        rankings = -spans, spans, ~np.isnan(spans)  # NaN sorts last
        best = np.unique([each.argsort(kind="stable")[:THUMBNAILS_PER_REASON] for each in rankings])
        kept = [indices[place] for place in best]
        rows = [index - first for index in kept if index >= first]
        for row, thumbnail in zip(rows, thumbnails(inputs, rows), strict=True):
            self.thumbnails[first + row] = float(new_spans[row]), thumbnail
        self.thumbnails = {index: self.thumbnails[index] for index in kept}

    def result(self) -> tuple[list[Suspect], Screening]:
        """Return all suspects so far, in the order seen. More batches may follow."""
        suspects = [each.copy() for each in self._suspects]
        screening: Screening = {
            "judged": 0,
            "isolated": self._isolated,
            "channel_dim": self._channel_dim or 1,
            "widths_vary": self._pooled,
            "gaps": [],
        }
        if not self._count:
            return suspects, screening
        table = self._held.shape[2] == 1
        held = Channels.of(torch.from_numpy(self._held[: self._count]))
        usual = Channels.of(torch.from_numpy(self._random_sample()[0])) if len(self._lots) else held

        broken, sound = held.nonfinite(), usual.mean
        if table:  # a column that is often NaN is reported once, and not for each row
            missing = usual.mean.isnan() & ~usual.mean.isnan().all(1, keepdim=True)
            counts = missing.sum(0)
            routine = (counts >= _FEWEST_GAPS) & (counts.max() >= GAP_SHARE * len(missing))
            broken &= ~(held.mean.isnan() & routine) | held.mean.isnan().all(1, keepdim=True)
            screening["gaps"] = [
                Gap(channel=channel, share=int(counts[channel]) / len(missing), marker=None)
                for channel in routine.nonzero()[:, 0].tolist()
            ] + _find_markers(usual.mean)
            # A column's scale takes in three quarters of its values, but whole rows that lie far
            # apart are faults up to a half. Scoring them as traces of one value finds those.
            as_traces = scoring.Moments(usual.mean, usual.std)
            rough = scoring.score(as_traces, scoring.learn(as_traces))
            sound = sound[~rough.oversized | (rough.distance.median(1).values <= _LIMIT**2)]
        not_finite = broken.any(1)

        baseline = scoring.learn(scoring.Moments(sound, None if table else usual.std))
        scores = scoring.score(scoring.Moments(held.mean, None if table else held.std), baseline)
        size = scores.distance.norm(dim=1) / math.sqrt(held.mean.shape[1])
        in_channel, channel = scores.distance.where(scores.outside, 0).max(1)
        spread, too_small = _find_flat(held, usual, baseline.centre, table=table)
        # A dimmed image may also lie somewhat far below the centre. One filled with −9999 lies very
        # far below it, and a saturated one above.
        dimmed = ((held.mean - baseline.centre).nansum(1) < 0) & (size <= _LIMIT**2)
        too_small &= dimmed | (in_channel == 0)
        long = usual.length.median() >= _LONG
        enough = len(usual.mean) >= (_FEWEST_LONG if long else scoring.FEWEST_SAMPLES)
        suspect = not_finite | (too_small | (in_channel > 0)) & enough

        for row in suspect.nonzero()[:, 0].tolist():
            reason: Reason
            if not_finite[row]:
                reason, ratio, at = "not finite", size[row], int(broken[row].byte().argmax())
            elif too_small[row]:
                reason, ratio, at = "too small", spread[row], None
            else:
                ratio = size[row] if scores.oversized[row] else in_channel[row]
                reason, at = "too large", int(channel[row])
            value = None
            if reason == "too large":
                ends, centre = (held.low[row, at], held.high[row, at]), baseline.centre[at]
                value = float(ends[0] if centre - ends[0] > ends[1] - centre else ends[1])
            index = int(self._indices[row])
            suspects.append(
                {
                    "index": index,
                    "id": self._ids.get(index),
                    "reason": reason,
                    "size": json_number(float(f"{ratio:.6g}")) if enough else None,
                    "channel": None if self._pooled else at,
                    "value": value,
                }
            )

        screening["judged"] = self._seen * enough
        if long and (usual_span := usual.span().nanmedian()) > 0:
            screening["isolated"] += int(((held.span() > _LIMIT * usual_span) & ~suspect).sum())
        return suspects, screening

    def _random_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Draw the reference anew from itself and the held samples; return it with its lots."""
        rows = np.concatenate([self._reference, self._held[: self._count]])
        lots = np.concatenate([self._lots, np.random.default_rng(self._seen).random(self._count)])
        kept = lots.argsort()[: len(self._held)]
        return rows[kept], lots[kept]


def find_guard(model: nn.Module) -> SampleGuard | None:
    """Return the model's first `SampleGuard`, if it has one."""
    return next((module for module in model.modules() if isinstance(module, SampleGuard)), None)


def describe_guard(guard: SampleGuard, counts: Tensor) -> GuardFigures:
    """Describe a guard for the record. `counts` is what `guard.counts` gained while observed."""
    _, _, shrunk, repaired = counts.tolist()
    return {
        "limit": guard.limit,
        "has_learnt": bool(guard.has_learnt),
        "shrunk": shrunk,
        "repaired": repaired,
    }


def _find_channel_dim(model: nn.Module, shape: torch.Size) -> int:
    """Return 1 or −1: the dimension of the inputs that has the width of the model's first layer.

    Failing that, the shorter of a sequence's two dimensions holds its channels.
    """
    if len(shape) < 3:
        return 1
    declared = {"in_channels": 1, "num_features": 1, "in_features": -1, "input_size": -1}
    declared |= {"embed_dim": -1, "normalized_shape": -1}
    widths = (
        (width[-1] if isinstance(width, tuple) and width else width, dim)
        for module in model.modules()
        for name, dim in declared.items()
        if (width := vars(module).get(name))
    )
    width, usual_dim = next(widths, (None, 1))
    shorter = -1 if len(shape) == 3 and shape[2] < shape[1] else 1
    return next((dim for dim in (usual_dim, -usual_dim) if shape[dim] == width), shorter)


def _summary(x: Tensor, real: Tensor | None) -> Tensor:
    """Summarise a batch (N, C, ...), leaving out the positions at which `real` is False."""
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    if x.dim() == 2:
        return x[..., None]
    x = x.flatten(2)
    fillers = math.nan, math.inf, -math.inf
    values, lows, highs = (x if real is None else x.where(real, filler) for filler in fillers)
    mean, std = scoring.measure(values)
    assert std is not None
    length = mean.new_full((), x.shape[2]) if real is None else real.sum(2).to(mean.dtype)
    return torch.stack([mean, std, lows.amin(2), highs.amax(2), length.expand_as(mean)], 2)


def _pool(summary: Tensor) -> Tensor:
    """Merge a summary's channels into one."""
    each = Channels.of(summary)
    means = each.mean.where(each.mean.isfinite(), math.nan)
    mean = means.nanmean(1)
    std = (each.std.square() + (means - mean[:, None]).square()).nanmean(1).sqrt()
    fields = mean, std, each.low.amin(1), each.high.amax(1), each.length.sum(1)
    return torch.stack(fields, 1)[:, None]


def _find_markers(table: Tensor) -> list[Gap]:
    """Find a value such as −9999 that fills much of a column, and lies far beyond the rest of it.

    It would set the column's scale, so none of its rows would be a suspect.
    """
    gaps = []
    for end in table.nan_to_num(math.inf).amin(0), table.nan_to_num(-math.inf).amax(0):
        counts = (table == end).sum(0)
        common = (counts >= max(TOO_MANY * len(table), _FEWEST_GAPS)) & (end != 0)
        if common.any():
            rest = scoring.learn(
                scoring.Moments(table.where(table != end, math.nan)[:, common], None)
            )
            far = scoring.score(scoring.Moments(end[None, common], None), rest).outside[0]
            gaps += [
                Gap(channel=at, share=int(counts[at]) / len(table), marker=float(end[at]))
                for at in common.nonzero()[far, 0].tolist()
            ]
    return gaps


def _find_flat(
    samples: Channels, usual: Channels, centre: Tensor, *, table: bool
) -> tuple[Tensor, Tensor]:
    """Return each sample's spread over the usual one, and whether that is too small.

    The guard's score cannot tell: normalised, a black image lies at an ordinary distance from the
    centre. The spread is the deviation within the channels or, for a table's row, across them.
    """
    varying = ((usual.mean != centre) | (usual.std > 0)) & usual.mean.isfinite()
    if (varying * usual.length).sum(1).median() < _FEWEST_VARYING:
        return torch.ones(len(samples.mean)), torch.zeros(len(samples.mean), dtype=torch.bool)

    if table:  # its largest columns are scaled down to the next, so that raw units do not rule
        sizes = usual.mean.abs().nanquantile(0.9, 0).nan_to_num(0, 0)
        weights = (sizes.topk(_FEWEST_VARYING).values[-1] / sizes).nan_to_num(1).clamp(max=1)

    def spread(of: Channels) -> Tensor:
        if not table:
            return of.std.square().nanmean(1).sqrt()
        values = (of.mean * weights).where(of.mean.isfinite(), math.nan)
        deviation = (values - values.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
        return deviation.where(values.isfinite().sum(1) >= _FEWEST_VARYING, math.nan)

    usual_spreads = spread(usual)
    median, quartile = usual_spreads.nanmedian(), usual_spreads.nanquantile(0.25)
    # A short sample can be flat by chance. The lower half of the spreads halves at their lower
    # quartile, and twenty such halvings leave one sample in a million.
    by_chance = (quartile / median).nan_to_num() ** 20
    bound = torch.where(samples.length[:, 0] >= _LONG, 1, by_chance).clamp(max=1 / _LIMIT)
    relative = spread(samples) / median
    # Where a table has many flat rows, they are a block of columns that is often left at zero.
    routine = table and (usual_spreads < bound[0] * median).sum() > GAP_SHARE * len(usual_spreads)
    return relative, (relative < bound) & (not routine)
