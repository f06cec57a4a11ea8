"""Which inputs are out of scale or not finite, from a few numbers for each and one reading."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trimnorm.inspection.measure.masks import Masks, Padded, padded_inputs
from trimnorm.inspection.measure.samples import Inputs
from trimnorm.inspection.measure.selection import float_tensors
from trimnorm.inspection.record import REASONS, Screening, Suspect
from trimnorm.layers import sample_scores
from trimnorm.layers.sample_scores import DEFAULT_LIMIT, Moments

MOST_CHANNELS = 4096  # past this, a sample is taken as one channel
MOST_HELD, _HELD_NUMBERS = 1 << 16, 1 << 23  # samples that wait to be judged, and their size
# The usual values come from a random sample, since sorting all of a wide table would be slow.
_FEWEST_DRAWN, _DRAWN_NUMBERS = 512, 1 << 18
_FEWEST_LONG = 4  # images or traces to judge by; their sizes vary less than those of short rows
_LARGEST = torch.finfo(torch.float32).max


class Sketch(NamedTuple):
    """All that is kept of some samples, as views of one row for each."""

    moments: Moments
    length: Tensor  # of one channel
    span: Tensor  # from its lowest value to its highest

    @classmethod
    def of(cls, rows: Tensor) -> "Sketch":
        return cls(Moments(*rows[:, :-2].chunk(3, 1)), rows[:, -2], rows[:, -1])

    def rows(self) -> Tensor:
        rows = torch.cat([*self.moments, self.length[:, None], self.span[:, None]], 1)
        return rows.clamp(-_LARGEST, _LARGEST).float()

    def pooled(self) -> "Sketch":
        length = self.length * self.moments.mean.shape[1]
        return Sketch(sample_scores.pooled(self.moments), length, self.span)


def sketch(inputs: Inputs | None, masks: Masks | None = None) -> Tensor | None:
    """`Sketch.rows`, or None unless the inputs are floats. Never waits for an accelerator."""
    if inputs is None:
        return None
    batches = [inputs] if isinstance(inputs, Tensor) else [image[None] for image in inputs]
    if len(list(float_tensors(batches))) < len(batches):
        return None
    if found := padded_inputs(inputs, masks or {}):
        return _sketch_without_padding(found).rows()
    each = [_sketch(x.detach()) for x in batches]
    if len({one.moments.mean.shape[1] for one in each}) > 1:  # grey images among colour ones
        each = [one.pooled() for one in each]
    return torch.cat([one.rows().to(batches[0].device) for one in each])


def _sketch(x: Tensor) -> Sketch:
    if x.dim() == 1 or x.shape[1] > MOST_CHANNELS:
        x = x.reshape(len(x), 1, -1)
    moments = sample_scores.measure(x)
    within = tuple(range(1, x.dim()))
    span = x.amax(within).to(moments.mean.dtype) - x.amin(within)
    return Sketch(moments, torch.full_like(span, math.prod(x.shape[2:])), span)


def _sketch_without_padding(inputs: Padded) -> Sketch:
    """Each sequence is one channel, as when their lengths vary."""

    def flat(padding: float) -> Tensor:
        return inputs.filled(padding).detach().flatten(1)

    mean, deviation, _ = sample_scores.measure(flat(math.nan)[:, None])
    length = inputs.real.sum(1).to(mean.dtype) * inputs.x.shape[inputs.channels]
    spoilt = (~flat(0).isfinite()).sum(1)
    share = (1 - spoilt / length).nan_to_num(0).clamp(max=1 - 2**-23)
    share = share.where((spoilt > 0) | (length == 0), 1)
    span = flat(-math.inf).amax(1).to(mean.dtype) - flat(math.inf).amin(1)
    return Sketch(Moments(mean, deviation, share[:, None]), length, span.where(length > 0, 0))


class Screen:
    """Holds sketches until it is full, then judges them by a random sample of all so far."""

    def __init__(self) -> None:
        self._seen = self._isolated = 0
        self._widths_vary = self._padded = self._judged = False
        self._settled: list[Suspect] = []
        self._held = 0
        self._rows = np.empty((0, 0), np.float32)
        self._indices = np.empty(MOST_HELD, np.int64)
        self._ids: dict[int, str] = {}
        self._reference = self._rows  # of the samples that are no longer held
        self._lots = np.empty(0)  # a random number for each of its rows; the lowest stay

    def add(self, rows: Tensor, first: int, ids: Sequence[Any] | None, padded: bool) -> None:
        """Take in a batch's `sketch`. `first` is the index of its first input."""
        self._padded |= padded
        new = self._in_common_width(rows.cpu().numpy())
        done = 0
        while done < len(new):
            if self._held == len(self._rows):
                self._settle()
            size = min(len(new) - done, len(self._rows) - self._held)
            place = slice(self._held, self._held + size)
            self._rows[place] = new[done : done + size]
            self._indices[place] = np.arange(first + done, first + done + size)
            if ids is not None:
                self._ids.update((first + row, str(ids[row])) for row in range(done, done + size))
            self._held, self._seen, done = self._held + size, self._seen + size, done + size

    def result(self) -> tuple[list[Suspect], Screening]:
        """As things stand; more inputs may follow."""
        suspects, isolated, judged = self._judge() if self._held else ([], 0, False)
        return [each.copy() for each in self._settled] + suspects, {
            "judged": self._seen if judged or self._judged else 0,
            "isolated": self._isolated + isolated,
            "widths_vary": self._widths_vary or self._padded,
        }

    def _in_common_width(self, new: np.ndarray) -> np.ndarray:
        """Where dimension 1 varies, as a sequence's length does, it holds no channels."""
        if not self._seen:
            self._make_room(new[:0], new[:0])
        if new.shape[1] == self._rows.shape[1]:
            return new
        if not self._widths_vary:
            self._widths_vary = True
            self._make_room(_pooled(self._rows[: self._held]), _pooled(self._reference))
        return _pooled(new)

    def _make_room(self, held: np.ndarray, reference: np.ndarray) -> None:
        width = held.shape[1]
        self._rows = np.empty((min(MOST_HELD, _HELD_NUMBERS // width), width), np.float32)
        self._rows[: len(held)], self._reference = held, reference

    def _settle(self) -> None:
        suspects, isolated, self._judged = self._judge()
        self._settled += suspects
        self._isolated += isolated
        self._reference, self._lots = self._sample_of_all()
        self._held, self._ids = 0, {}

    def _sample_of_all(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([self._reference, self._rows[: self._held]])
        lots = np.concatenate([self._lots, np.random.default_rng(self._seen).random(self._held)])
        kept = lots.argsort()[: self._drawn]
        return rows[kept], lots[kept]

    @property
    def _drawn(self) -> int:
        return max(_FEWEST_DRAWN, _DRAWN_NUMBERS // self._rows.shape[1])

    def _judge(self) -> tuple[list[Suspect], int, bool]:
        among = held = Sketch.of(torch.from_numpy(self._rows[: self._held]))
        if self._seen > min(self._held, self._drawn):  # else the sample would be a copy of all
            among = Sketch.of(torch.from_numpy(self._sample_of_all()[0]))
        reasons, sizes, isolated = _verdicts(held, among)
        rows = (reasons >= 0).nonzero()[:, 0]
        found = self._indices[rows.numpy()].tolist(), reasons[rows].tolist(), sizes[rows].tolist()
        suspects = [
            Suspect(
                index=index,
                id=self._ids.get(index),
                reason=REASONS[reason],
                size=None if math.isnan(size) else float(f"{size:.6g}"),
            )
            for index, reason, size in zip(*found, strict=True)
        ]
        return suspects, int(isolated.sum()), not sizes.isnan().all()


def _pooled(rows: np.ndarray) -> np.ndarray:
    return Sketch.of(torch.from_numpy(rows)).pooled().rows().numpy()


def _verdicts(samples: Sketch, among: Sketch) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample: its place in REASONS or −1, its size or NaN, and if it has lone peaks."""
    long = bool(among.length.median() >= sample_scores.LONG)
    fewest = _FEWEST_LONG if long else sample_scores.FEWEST_SAMPLES
    usual = sample_scores.usual_of(among.moments, fewest)
    scores = sample_scores.score(samples.moments, usual, DEFAULT_LIMIT)
    usual_spread = sample_scores.usual_spread_of(among.moments, among.length, usual.centre, fewest)
    spread, too_small = sample_scores.score_spread(samples.moments, samples.length, usual_spread)

    # A dimmed image may also lie somewhat far below the centre. One filled with −9999 lies very
    # far below it, and a saturated one above.
    dimmed = ((samples.moments.mean - usual.centre).mean(1) < 0) & (scores.size <= DEFAULT_LIMIT**2)
    too_small &= ~scores.not_finite & (dimmed | ~scores.too_large)
    by_one_channel = scores.too_large & (scores.size <= DEFAULT_LIMIT)
    sizes = scores.size.where(~by_one_channel, sample_scores.SHRUNK_SIZE / scores.shrink.amin(1))
    sizes = sizes.where(~too_small, spread).clamp(max=_LARGEST).where(usual.typical > 0, math.nan)
    reasons = torch.full_like(sizes, -1, dtype=torch.long)
    reasons[scores.too_large] = REASONS.index("too large")
    reasons[too_small] = REASONS.index("too small")
    reasons[scores.not_finite] = REASONS.index("not finite")
    reasons[samples.length == 0] = -1  # nothing but padding

    usual_span = among.span.nanmedian()
    many_values = samples.length * samples.moments.mean.shape[1] >= sample_scores.LONG
    peaked = many_values & (samples.span > DEFAULT_LIMIT * usual_span) & (usual_span > 0)
    return reasons, sizes, peaked & (reasons < 0)
