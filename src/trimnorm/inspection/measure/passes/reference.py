"""The passes over a tensor: what they return, and their reference in plain torch.

The Numba and Triton kernels compute the same, faster. Everything else in the inspector
works on these small results. Values that are not finite are counted and otherwise ignored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trimnorm.formats import FORMATS, round_to

Z_LIMIT = 64  # the end bins also hold all that lies beyond
Z_BINS_PER_UNIT = 4
Z_BINS = 2 * Z_LIMIT * Z_BINS_PER_UNIT
HALF_FORMATS = {"float16": torch.float16, "bfloat16": torch.bfloat16}
PATTERNS_PER_BINADE = 128
FINITE_PATTERNS = 255 * PATTERNS_PER_BINADE  # of one sign
# An even pattern is one value; an odd one is the open interval between its neighbours.
PATTERN_SIZES = (np.arange(FINITE_PATTERNS, dtype=np.int32) << 16).view(np.float32).astype(float)
_SLICE = 1 << 24  # values at a time, to bound the temporaries


class BatchTails(NamedTuple):
    """One batch of shape (N, C, S), with z = (x − μ) / √(v + eps) per channel."""

    moments: np.ndarray  # (5, C): count, mean, and the sums of (x − μ)², ³ and ⁴
    kept: np.ndarray  # (3, T, C): count, mean and variance of the values within each threshold
    peak: np.ndarray  # (N, C): the z of largest size
    place: np.ndarray  # (N, C): where among the S values it is
    outliers: np.ndarray  # (N, C): how many values lie beyond the first threshold
    histogram: np.ndarray  # (Z_BINS,): of z, all channels together


@dataclass
class BitCounts:
    """Running counts of bit patterns, from which the fit of any format follows.

    A pattern is a float32's sign, exponent and top 6 mantissa bits, and a last bit that says
    whether any other is set. That decides exactly how the value rounds to 5 mantissa bits or
    fewer, at any power-of-two scale. The two 16-bit formats need more bits, so the values are
    rounded to them directly: `half_seen` marks the codes that occur, and `half_noise` sums the
    squared errors, each with a row for float16 and one for bfloat16.
    """

    patterns: np.ndarray = field(default_factory=lambda: np.zeros(1 << 16, np.int64))
    half_seen: np.ndarray = field(default_factory=lambda: np.zeros((2, 1 << 16), np.bool_))
    half_overflow: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))
    half_noise: np.ndarray = field(default_factory=lambda: np.zeros(2))

    def add(
        self, patterns: np.ndarray, seen: np.ndarray, overflow: np.ndarray, noise: np.ndarray
    ) -> None:
        """Add the counts of one batch, as the Triton pass returns them."""
        self.patterns += patterns
        self.half_seen |= seen
        self.half_overflow += overflow
        self.half_noise += noise

    def sizes(self) -> np.ndarray:
        """Count the finite values but zero by the pattern of their size, as in `PATTERN_SIZES`."""
        sizes = self.patterns.reshape(2, -1)[:, :FINITE_PATTERNS].sum(0)
        sizes[0] = 0
        return sizes


def measure_tails(x: Tensor, thresholds: Sequence[float], eps: float) -> BatchTails:
    """Measure a batch of shape (N, C, S) in float64, a few channels at a time."""
    channels = max(1, _SLICE // (x.shape[0] * x.shape[2]))
    slices = [_measure_slice(part.double(), thresholds, eps) for part in x.split(channels, 1)]
    *per_channel, histograms = zip(*slices, strict=True)
    joined = [torch.cat(parts, -1) for parts in per_channel] + [torch.stack(histograms).sum(0)]
    return BatchTails(*(tensor.cpu().numpy() for tensor in joined))


def _measure_slice(x: Tensor, thresholds: Sequence[float], eps: float) -> tuple[Tensor, ...]:
    def centre(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count = mask.sum((0, 2)).double()
        mean = x.where(mask, 0).sum((0, 2)) / count.clamp(min=1)
        return count, mean, (x - mean[:, None]).where(mask, 0)

    finite = x.isfinite()
    count, mean, deviation = centre(finite)
    sums = [deviation.pow(power).sum((0, 2)) for power in (2, 3, 4)]
    z = deviation / (sums[0] / count.clamp(min=1) + eps).sqrt()[:, None]
    size = z.abs()

    kept = []
    for threshold in thresholds:
        kept_count, kept_mean, spread = centre(finite & (size <= threshold))
        kept_var = spread.square().sum((0, 2)) / kept_count.clamp(min=1)
        kept.append(torch.stack([kept_count, kept_mean, kept_var]))

    place = size.argmax(2, keepdim=True)
    bins = ((z[finite] + Z_LIMIT) * Z_BINS_PER_UNIT).nan_to_num().clamp(0, Z_BINS - 1).long()
    return (
        torch.stack([count, mean, *sums]),
        torch.stack(kept, 1),
        z.gather(2, place).squeeze(2),
        place.squeeze(2),
        (size > thresholds[0]).sum(2),
        bins.bincount(minlength=Z_BINS),
    )


def find_peak(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first finite value of largest size and its flat index, without a GPU wait."""
    flat = x.reshape(-1)
    at = flat.abs().nan_to_num_(0, 0, 0).argmax(0, keepdim=True)
    return flat.gather(0, at)[0].double(), at[0]


def count_bits(x: Tensor, counts: BitCounts) -> None:
    """Add the finite values of `x` to `counts`."""
    largest = torch.finfo(torch.float32).max
    for part in x.reshape(-1).split(_SLICE):
        values = part[part.isfinite()]
        values = (values.clamp(-largest, largest) if x.dtype == torch.float64 else values).float()
        bits = values.view(torch.int32)
        patterns = ((bits >> 16) & 0xFFFF) | ((bits & 0xFFFF) != 0)
        counts.patterns += patterns.bincount(minlength=1 << 16).cpu().numpy()
        for row, (name, dtype) in enumerate(HALF_FORMATS.items()):
            rounded = round_to(values, FORMATS[name], saturate=True)
            codes = rounded.to(dtype).view(torch.int16).int() & 0xFFFF
            counts.half_seen[row] |= (codes.bincount(minlength=1 << 16) > 0).cpu().numpy()
            counts.half_overflow[row] += int(values.to(dtype).isinf().sum())
            counts.half_noise[row] += float((rounded - values).double().square().sum())
