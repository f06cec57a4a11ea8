"""`measure_tails` and `count_bits` in Triton, for contiguous x of float32 or narrower.

The results stay on the GPU. Only integers are added atomically, so every run gives the same bits.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from trimnorm.inspection.measure.passes import reference

Z_BINS, Z_LIMIT = tl.constexpr(reference.Z_BINS), tl.constexpr(reference.Z_LIMIT)
Z_BINS_PER_UNIT = tl.constexpr(reference.Z_BINS_PER_UNIT)
CODES = tl.constexpr(1 << 16)
_TILE = 1024  # values


def measure_tails(x: Tensor, thresholds: Sequence[float], eps: float) -> tuple[Tensor, ...]:
    """Return the fields of `BatchTails`. It reads x three times, and once for each threshold."""
    rows, channels, plane = x.shape
    moments = x.new_empty((5, channels), dtype=torch.float64)
    kept = moments.new_empty((3, len(thresholds), channels))
    peak = moments.new_empty((rows, channels))
    place, outliers = x.new_empty((2, rows, channels), dtype=torch.int64)
    histograms = place.new_zeros((channels, reference.Z_BINS))
    width = 1 if plane == 1 else 16 if plane < 128 else 256  # each is a kernel to compile
    results = moments, kept, peak, place, outliers
    limits = _on_device(tuple(thresholds), x.device)
    sizes = len(limits), rows, channels, plane
    _tails[channels,](x, limits, eps, *results, histograms, *sizes, _TILE // width, width)
    return *results, histograms.sum(0)


def count_bits(x: Tensor) -> tuple[Tensor, ...]:
    """Return the fields of `BitCounts`, for x alone. It reads x once."""
    blocks = triton.cdiv(x.numel(), 4 * _TILE)
    patterns = x.new_zeros(1 << 16, dtype=torch.int64)
    seen = x.new_zeros((2, 1 << 16), dtype=torch.int8)
    totals = x.new_empty((blocks, 2, 2), dtype=torch.float64)
    _bits[blocks,](x, patterns, seen, totals, x.numel(), 4 * _TILE, num_warps=8)
    overflow, noise = totals.sum(0).T
    return patterns, seen.view(torch.bool), overflow.long(), noise


@lru_cache
def _on_device(thresholds: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(thresholds, dtype=torch.float64, device=device)  # the copy waits


@triton.jit(do_not_specialize=["limit_count", "rows", "channels", "plane"])
def _tails(
    x: tl.tensor,
    limits: tl.tensor,
    eps: tl.float64,
    moments: tl.tensor,
    kept: tl.tensor,
    peak: tl.tensor,
    place: tl.tensor,
    outliers: tl.tensor,
    histograms: tl.tensor,
    limit_count: tl.int32,
    rows: tl.int64,
    channels: tl.int64,
    plane: tl.int64,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program owns one channel of (N, C, S), and walks over it in tiles of (ROWS, WIDTH)."""
    channel = tl.program_id(0).to(tl.int64)
    own = x + channel * plane, rows, channels, plane
    across = tl.cdiv(plane, WIDTH)
    tiles = tl.cdiv(rows, ROWS) * across
    zero = tl.full((ROWS, WIDTH), 0, tl.float64)

    count, total, _ = _sums_within(own, tiles, 0.0, float("inf"), 0.0, zero)
    mean = total / tl.maximum(count, 1)

    squares, cubes, fourths, nearest, gap = zero, zero, zero, zero, zero + float("inf")
    tile = tl.full((), 0, tl.int64)
    while tile < tiles:
        values, finite = _load(own, tile, zero)
        d = tl.where(finite, values - mean, 0.0)
        squares += d * d
        cubes += d * d * d
        fourths += d * d * (d * d)
        nearer = finite & (tl.abs(d) < gap)
        nearest, gap = tl.where(nearer, values, nearest), tl.where(nearer, tl.abs(d), gap)
        tile += 1
    found = count, mean, tl.sum(squares), tl.sum(cubes), tl.sum(fourths)
    for which in tl.static_range(5):
        tl.store(moments + which * channels + channel, found[which])
    deviation = tl.sqrt(found[2] / tl.maximum(count, 1) + eps)

    # Sum around a value that every threshold keeps: a huge outlier drags the mean far from those.
    shift = tl.max(tl.where(gap == tl.min(gap), nearest, float("-inf")))
    index = tl.full((), 0, tl.int32)
    while index < limit_count:
        reach = tl.load(limits + index) * deviation
        n, first, second = _sums_within(own, tiles, mean, reach, shift, zero)
        drift = first / tl.maximum(n, 1)
        var = tl.maximum(second / tl.maximum(n, 1) - drift * drift, 0.0)
        tl.store(kept + index * channels + channel, n)
        tl.store(kept + (limit_count + index) * channels + channel, shift + drift)
        tl.store(kept + (2 * limit_count + index) * channels + channel, var)
        index += 1

    limit, scale = tl.load(limits) * deviation, Z_BINS_PER_UNIT / deviation
    tile = tl.full((), 0, tl.int64)
    while tile < tiles:
        row = tile // across * ROWS + tl.arange(0, ROWS)
        beyond = tl.full((ROWS, WIDTH), 0, tl.int32)
        column = beyond.to(tl.int64) + tl.arange(0, WIDTH)[None, :]
        best, best_at, stop = zero, column, tile + across
        while tile < stop:
            values, finite = _load(own, tile, zero)
            d = tl.where(finite, values - mean, 0.0)
            higher = tl.abs(d) > tl.abs(best)
            best, best_at = tl.where(higher, d, best), tl.where(higher, column, best_at)
            beyond += (tl.abs(d) > limit).to(tl.int32)
            bins = tl.minimum(tl.maximum(d * scale + Z_LIMIT * Z_BINS_PER_UNIT, 0), Z_BINS - 1)
            tl.atomic_add(histograms + channel * Z_BINS + bins.to(tl.int32), 1, finite, "relaxed")
            column += WIDTH
            tile += 1
        highest = tl.abs(best) == tl.max(tl.abs(best), 1, keep_dims=True)
        at = tl.min(tl.where(highest, best_at, plane), 1)
        z = tl.sum(tl.where(best_at == at[:, None], best, 0.0), 1) / deviation
        tl.store(peak + row * channels + channel, z, row < rows)
        tl.store(place + row * channels + channel, at, row < rows)
        tl.store(outliers + row * channels + channel, tl.sum(beyond, 1), row < rows)


@triton.jit
def _load(own: tl.tuple, tile: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's values in float64, and which of them are there and finite."""
    start, rows, channels, plane = own
    across = tl.cdiv(plane, like.shape[1])
    row = tile // across * like.shape[0] + tl.arange(0, like.shape[0])[:, None]
    column = tile % across * like.shape[1] + tl.arange(0, like.shape[1])[None, :]
    there = (row < rows) & (column < plane)
    values = tl.load(start + row * channels * plane + column, there, other=0.0).to(tl.float32)
    return values.to(tl.float64), there & (tl.abs(values) < float("inf"))


@triton.jit
def _sums_within(
    own: tl.tuple,
    tiles: tl.tensor,
    mean: tl.tensor,
    reach: tl.tensor,
    shift: tl.tensor,
    zero: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Count, Σ d and Σ d² of the values within `reach` of `mean`, where d = x − shift."""
    count, first, second = zero, zero, zero
    tile = tl.full((), 0, tl.int64)
    while tile < tiles:
        values, finite = _load(own, tile, zero)
        counts = finite & (tl.abs(values - mean) <= reach)
        d = tl.where(counts, values - shift, 0.0)
        count += counts.to(tl.float64)
        first += d
        second += d * d
        tile += 1
    return tl.sum(count), tl.sum(first), tl.sum(second)


@triton.jit(do_not_specialize=["count"])
def _bits(
    x: tl.tensor,
    patterns: tl.tensor,
    seen: tl.tensor,
    totals: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns BLOCK values. `totals` gets each 16-bit format's overflows and noise."""
    block = tl.program_id(0).to(tl.int64)
    index = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, index < count, other=0.0).to(tl.float32)
    finite = (index < count) & (tl.abs(values) < float("inf"))
    bits, size = values.to(tl.int32, bitcast=True), tl.where(finite, tl.abs(values), 0.0)
    top = (bits >> 16) & 0xFFFF
    # After a ReLU half the values are zero, and they would all queue for one counter.
    pattern = top | ((bits & 0xFFFF) != 0).to(tl.int32)
    tl.atomic_add(patterns + pattern, 1, finite & (bits != 0), "relaxed")
    tl.atomic_add(patterns, tl.sum((finite & (bits == 0)).to(tl.int64)), sem="relaxed")

    half = tl.minimum(size, 65504.0).to(tl.float16)
    half_code = half.to(tl.int16, bitcast=True).to(tl.int32)
    size_bits = size.to(tl.int32, bitcast=True)
    in_range = tl.minimum(size_bits, 0x7F7F0000)  # the largest bfloat16
    bfloat_code = (in_range + 0x7FFF + ((in_range >> 16) & 1)) >> 16
    codes = half_code, bfloat_code
    rounded = half.to(tl.float32), (bfloat_code << 16).to(tl.float32, bitcast=True)
    overflows = size >= 65520.0, size_bits >= 0x7F7F8000
    for row in tl.static_range(2):
        tl.store(seen + row * CODES + (codes[row] | (top & 0x8000)), 1, finite)
        error = (rounded[row] - size).to(tl.float64)
        tl.store(totals + 4 * block + 2 * row, tl.sum(overflows[row].to(tl.int32)))
        tl.store(totals + 4 * block + 2 * row + 1, tl.sum(error * error))
