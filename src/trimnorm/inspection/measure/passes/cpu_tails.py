"""`measure_tails` in Numba, for contiguous float32 on the CPU."""

from collections.abc import Sequence

import numpy as np
from numpy import float32, int32, uint64
from torch import Tensor

from trimnorm.common.jit import serial_kernel
from trimnorm.inspection.measure.passes.reference import (
    Z_BINS,
    Z_BINS_PER_UNIT,
    Z_LIMIT,
    BatchTails,
)
from trimnorm.inspection.measure.passes.threads import run_in_threads


def measure_tails(x: Tensor, thresholds: Sequence[float], eps: float) -> BatchTails:
    """Measure a batch of shape (N, C, S). Each thread takes a range of the channels."""
    values, limits = x.numpy(), np.array(thresholds, np.float64)
    rows, channels, _ = values.shape
    outputs = (
        np.zeros((5, channels)),
        np.zeros((3, len(limits), channels)),
        np.zeros((rows, channels)),
        np.zeros((rows, channels), np.int32),
        np.zeros((rows, channels), np.int32),
    )

    def measure(first: int, last: int) -> np.ndarray:
        return _tails(values, first, last, limits, eps, *outputs)

    return BatchTails(*outputs, np.sum(run_in_threads(measure, channels, values.size), 0))


@serial_kernel
def _tails(
    x: np.ndarray,
    first: int,
    last: int,
    thresholds: np.ndarray,
    eps: float,
    moments: np.ndarray,
    kept: np.ndarray,
    peak: np.ndarray,
    place: np.ndarray,
    outliers: np.ndarray,
) -> np.ndarray:
    """Fill in the fields of `BatchTails` for the channels `first` to `last`; return the histogram.

    Each channel is copied out once, and stays in cache for all its passes.
    """
    rows, _, width = x.shape
    gathered = np.empty(rows * width, np.float32)
    sizes = np.empty(rows * width, np.int32)
    bins = np.empty(rows * width, np.uint16)
    # Neighbours often share a bin; four copies keep their increments from queueing.
    histogram = np.zeros((4, Z_BINS), np.int64)
    for channel in range(first, last):
        _gather(x, channel, gathered)
        values = gathered
        total = _sum(values)
        if not np.isfinite(total):
            values = gathered[np.isfinite(gathered)]
            total = _sum(values)
        if values.size == 0:
            continue

        mean = total / values.size
        squares, cubes, fourths = _central_sums(values, mean)
        for index, moment in enumerate((float(values.size), mean, squares, cubes, fourths)):
            moments[index, channel] = moment
        deviation = np.sqrt(squares / values.size + eps)

        for index in range(thresholds.size):
            within = _kept_moments(values, mean, thresholds[index] * deviation)
            for which in range(3):
                kept[which, index, channel] = within[which]

        _write_sort_keys(gathered, mean, sizes)
        limit = thresholds[0] * deviation
        for row in range(rows):
            start = row * width
            at = _argmax(sizes, start, width) if width > 1 else 0
            if sizes[start + at] >= 0:
                distance = gathered[start + at] - mean
                peak[row, channel], place[row, channel] = distance / deviation, at
                if abs(distance) > limit:
                    outliers[row, channel] = _count_beyond(
                        gathered[start : start + width], mean, limit
                    )

        scale = Z_BINS_PER_UNIT / deviation
        for i in range(values.size):
            position = int32((values[i] - mean) * scale + Z_LIMIT * Z_BINS_PER_UNIT)
            bins[i] = min(max(position, int32(0)), int32(Z_BINS - 1))
        for i in range(values.size):
            histogram[i & 3, bins[i]] += 1
    return histogram.sum(0)


@serial_kernel
def _gather(x: np.ndarray, channel: int, gathered: np.ndarray) -> None:
    rows, _, width = x.shape
    if width == 1:
        for row in range(rows):
            gathered[row] = x[row, channel, 0]
        return
    for row in range(rows):
        for i in range(width):
            gathered[uint64(row * width + i)] = x[row, channel, i]


@serial_kernel
def _sum(values: np.ndarray) -> float:
    total = 0.0
    for i in range(values.size):
        total += values[i]
    return total


@serial_kernel
def _central_sums(values: np.ndarray, mean: float) -> tuple[float, float, float]:
    squares = cubes = fourths = 0.0
    for i in range(values.size):
        distance = values[i] - mean
        square = distance * distance
        squares += square
        cubes += square * distance
        fourths += square * square
    return squares, cubes, fourths


@serial_kernel
def _kept_moments(values: np.ndarray, mean: float, limit: float) -> tuple[float, float, float]:
    """Return the count, mean and variance of the values within `limit` of `mean`."""
    # Sum around a kept value: a huge outlier drags the mean far from all of them.
    shift = 0.0
    for i in range(values.size):
        if abs(values[i] - mean) <= limit:
            shift = np.float64(values[i])
            break
    count = total = squares = 0.0
    for i in range(values.size):
        weight = 1.0 if abs(values[i] - mean) <= limit else 0.0
        distance = (values[i] - shift) * weight
        count += weight
        total += distance
        squares += distance * distance
    offset = total / count
    return count, shift + offset, max(squares / count - offset * offset, 0.0)


@serial_kernel
def _write_sort_keys(values: np.ndarray, mean: float, sizes: np.ndarray) -> None:
    """Write integers that sort as |value − mean| does, and −1 for a value that is not finite."""
    for i in range(values.size):
        size = float32(0.5 * abs(values[i] - mean)).view(int32)
        sizes[i] = size if abs(values[i]) < np.inf else -1


@serial_kernel
def _argmax(sizes: np.ndarray, start: int, width: int) -> int:
    """An argmax that vectorises: the position rides in the low half of a 64-bit maximum."""
    best = np.int64(-(1 << 62))
    for i in range(width):
        best = max(best, (np.int64(sizes[uint64(start + i)]) << 32) | (width - i))
    return width - int(best & 0xFFFFFFFF)


@serial_kernel
def _count_beyond(values: np.ndarray, mean: float, limit: float) -> int:
    count = 0
    for i in range(values.size):
        count += (abs(values[i] - mean) > limit) & (abs(values[i]) < np.inf)
    return count
