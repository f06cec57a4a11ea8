"""Choose the calibrated scales: for each row of a weight, and for a stream of inputs.

A scale is given as a clip: the |value| that it maps to the format's largest.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.formats import Format, round_to
from trimnorm.simulation.recipes import Rounding

_DROPPED_BITS = 13  # of a float32, which leaves 1,024 bins between two powers of two
_FIRST_NON_FINITE = 0xFF << 23 >> _DROPPED_BITS
_COARSE, _HALVINGS = 0.25, 3  # the search's first step in octaves, and how often that is halved
_OCTAVES = 24  # below the largest value, at most
_CHUNK = 2**17  # values that stay in a CPU's cache through a search


def round_scaled(x: Tensor, format: Format, clip: Tensor) -> Tensor:
    """Round float32 or float64 values with the arithmetic of torch's fake quantisation."""
    scale = (clip / format.largest).clamp(min=torch.finfo(x.dtype).tiny)
    # An integer format saturates by itself.
    return round_to(x * scale.reciprocal(), format, saturate=not format.is_integer).mul_(scale)


def finite_sizes(x: Tensor) -> Tensor:
    """Return |x|, with zero for inf and NaN."""
    return x.abs().nan_to_num_(0.0, 0.0)


def best_shares(rows: Tensor, format: Format) -> Tensor:
    """For each row of a weight, find the clip with the least squared error, over the row's peak."""
    at_once = max(_CHUNK // rows.shape[1], 1) if rows.is_cpu else len(rows)
    return torch.cat([_search(finite_sizes(part), None, format) for part in rows.split(at_once)])


class Histogram:
    """Counts every finite |value| seen, in bounded memory however many there were."""

    def __init__(self) -> None:
        self.least = self.largest = 0.0  # signed, and so that they take in zero
        self.bins = self.counts = torch.zeros(0, dtype=torch.int64, device="cpu")

    @property
    def peak(self) -> float:
        return max(-self.least, self.largest)

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        values = x.detach().nan_to_num(0.0, 0.0, 0.0).flatten()
        least, largest = values.aminmax()
        self.least, self.largest = min(self.least, least.item()), max(self.largest, largest.item())
        bins = values.abs_().float().view(torch.int32) >> _DROPPED_BITS
        counts = torch.bincount(bins, minlength=_FIRST_NON_FINITE + 1).cpu()
        counts[self.bins] += self.counts
        self.bins = counts[:_FIRST_NON_FINITE].nonzero().flatten()
        self.counts = counts[self.bins]

    def range_for(self, rounding: Rounding) -> tuple[float, float]:
        """The two values that should map to the ends of the format."""
        if rounding.scaling == "zero point":
            return self.least, self.largest
        clip = self.peak
        if rounding.scaling == "best":
            centres = (self.bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).int()
            centres = centres.view(torch.float32).double().clamp(max=clip)
            # The true peak goes in too, with no weight, so that the share is of that.
            sizes, counts = F.pad(centres, (0, 1), value=clip), F.pad(self.counts, (0, 1))
            clip *= _search(sizes[None], counts, rounding.format).item()
        return -clip, clip


def _search(sizes: Tensor, counts: Tensor | None, format: Format) -> Tensor:
    """Step down from each row's peak until clipping alone costs more, then close in on the best."""
    sizes = sizes / sizes.amax(1, keepdim=True).clamp(min=torch.finfo(sizes.dtype).tiny)
    best = start = sizes.new_zeros(len(sizes), 1)
    least = start + torch.inf

    def total(errors: Tensor) -> Tensor:
        squares = errors.square_()
        return (squares if counts is None else squares.mul_(counts)).sum(1, keepdim=True)

    def consider(octaves: Tensor) -> None:
        nonlocal best, least
        error = total(round_scaled(sizes, format, octaves.exp2()).sub_(sizes))
        best, least = torch.where(error < least, octaves, best), error.minimum(least)

    consider(start)
    for step in range(1, int(_OCTAVES / _COARSE)):
        if (total((sizes - 2 ** (-step * _COARSE)).relu_()) >= least).all():
            break
        consider(start - step * _COARSE)
    if not format.is_integer:  # a float's values may fall better with room to spare
        for step in range(1, int(1 / _COARSE)):
            consider(start + step * _COARSE)
    for halving in range(1, _HALVINGS + 1):
        centre = best
        for direction in -1, 1:
            consider(centre + direction * _COARSE / 2**halving)
    return best.exp2().flatten()
