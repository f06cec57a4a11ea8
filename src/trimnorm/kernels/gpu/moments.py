"""Count, mean and variance of a program's values, or of those among them that lie within bounds.

Sums are float32, of differences from a centre: the mean of the first values that count. An outlier
is masked before it reaches the centre or is squared, so it costs the others no precision.
"""

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.gpu.entry import Job
from trimnorm.kernels.gpu.per_channel import Bounds, Moments, load_moments
from trimnorm.kernels.gpu.tiles import Share, folded, locate


@triton.jit
def join(table: tl.tensor, row: tl.tensor, job: Job, TILE: tl.constexpr) -> Moments:
    """The moments of a whole from its parts', which start at `row` of (parts, STAT_ROWS, C)."""
    own = job.own
    n, mean, var = load_moments(table, row, own, own.real)
    first = tl.full((), 1, tl.int32)
    while first < job.parts:
        part = first + tl.arange(0, TILE.parts)[None, :]
        there = own.real & (part < job.parts)
        each = load_moments(table, contract.STAT_ROWS * part + row, own, there)
        total = n + tl.sum(each.n, 1, keep_dims=True)
        joint = (n * mean + tl.sum(each.n * each.mean, 1, keep_dims=True)) / tl.maximum(total, 1)
        gaps, gap = each.mean - joint, mean - joint
        squares = tl.sum(each.n * (each.var + gaps * gaps), 1, keep_dims=True)
        var = (n * (var + gap * gap) + squares) / tl.maximum(total, 1)
        n, mean = total, joint
        first += TILE.parts
    return Moments(n, mean, var)


@triton.jit
def measure(
    x: tl.tensor, held: tl.tensor, bounds: Bounds, own: Share, TILE: tl.constexpr
) -> Moments:
    """`held` is the program's only tile, from `load_padded`, or None. `bounds` may be None."""
    zero = tl.full((TILE.width, 1), 0, tl.float32)
    n, centre, first, second = zero, zero, zero, zero
    # A channel whose squares overflow float32 is measured once more, scaled down.
    shrunk = zero != 0
    pending = tl.full((), 1, tl.int32)
    while pending > 0:
        scale = tl.where(shrunk, 2.0**-80, 1.0)
        if held is not None:
            counted, centre, first, second = _sums_of_tile(held, bounds, scale, own, TILE)
        else:
            counted, centre, first, second = _sums_of_span(x, bounds, scale, own, TILE)
        n = counted.to(tl.float32)
        overflowed = ~(second < float("inf")) & ~shrunk
        shrunk |= overflowed
        pending = tl.max(overflowed.to(tl.int32))
    # Rounded properly, these are exact for a constant channel.
    drift = tl.div_rn(first, tl.maximum(n, 1))
    var = tl.fma(-drift, drift, tl.div_rn(second, tl.maximum(n, 1)))
    unscale = tl.where(shrunk, 2.0**80, 1.0)
    mean = (centre * unscale).to(tl.float64) + (drift * unscale).to(tl.float64)
    var = tl.where(var < 0, 0.0, var).to(tl.float64)
    return Moments(n.to(tl.float64), mean, tl.where(shrunk, var * 2.0**160, var))


@triton.jit
def _sums_of_tile(
    values: tl.tensor, bounds: Bounds, scale: tl.tensor, own: Share, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Count, centre, Σ d and Σ d², where d = x·scale − centre."""
    _, owned = locate(own, own.start, TILE.length, TILE)
    counts = _counting(values, owned, bounds)
    n = _count(counts, bounds, own.stop - own.start)
    centre = tl.sum(tl.where(counts, values * scale, 0.0), 1, keep_dims=True) / tl.maximum(n, 1)
    d = tl.where(counts, tl.fma(values, scale, -centre), 0.0)
    return n, centre, tl.sum(d, 1, keep_dims=True), tl.sum(d * d, 1, keep_dims=True)


@triton.jit
def _sums_of_span(
    x: tl.tensor, bounds: Bounds, scale: tl.tensor, own: Share, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The same over many tiles. Each place in the tile keeps its own sums until the end."""
    centre = _centre_of_span(x, bounds, scale, own, TILE)
    LENGTH: tl.constexpr = TILE.length * TILE.depth
    zero = tl.full((TILE.width, TILE.length), 0, tl.float32)
    n, first, second = zero, zero, zero
    start = own.start
    while start < own.stop:
        offsets, owned = locate(own, start, LENGTH, TILE)
        values = load_padded(x, offsets, owned)
        counts = _counting(values, owned, bounds)
        d = tl.where(counts, tl.fma(values, scale, -centre), 0.0)
        n += folded(tl.where(counts, 1.0, 0.0), TILE)
        first += folded(d, TILE)
        second += folded(d * d, TILE)
        start += LENGTH
    counted = _count(n, bounds, own.stop - own.start)
    return counted, centre, tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)


@triton.jit
def _centre_of_span(
    x: tl.tensor, bounds: Bounds, scale: tl.tensor, own: Share, TILE: tl.constexpr
) -> tl.tensor:
    """Reads on until half a tile's values have counted: one tile, unless outliers come first."""
    n = tl.full((TILE.width, 1), 0, tl.int32)
    total = tl.full((TILE.width, 1), 0, tl.float32)
    fewest = tl.full((), 0, tl.int32)
    start = own.start
    while (start < own.stop) & (2 * fewest < TILE.length):
        offsets, owned = locate(own, start, TILE.length, TILE)
        values = load_padded(x, offsets, owned)
        counts = _counting(values, owned, bounds)
        n += _count(counts, bounds, tl.minimum(own.stop - start, TILE.length))
        total += tl.sum(tl.where(counts, values * scale, 0.0), 1, keep_dims=True)
        fewest = tl.min(tl.where(own.real, n, TILE.length))
        start += TILE.length
    return total / tl.maximum(n, 1)


@triton.jit
def load_padded(x: tl.tensor, offsets: tl.tensor, owned: tl.tensor) -> tl.tensor:
    """A tile to measure. It is padded with NaN, which lies within no bounds."""
    return tl.load(x + offsets, owned, other=float("nan")).to(tl.float32)


@triton.jit
def _counting(values: tl.tensor, owned: tl.tensor, bounds: Bounds) -> tl.tensor:
    return owned if bounds is None else (values >= bounds.low) & (values <= bounds.high)


@triton.jit
def _count(counts: tl.tensor, bounds: Bounds, size: tl.tensor) -> tl.tensor:
    # A sum would do for both, but Triton may have each thread add up the whole of a bare mask.
    if bounds is None:
        n = tl.full((counts.shape[0], 1), size, tl.int32)
    else:
        if counts.dtype == tl.int1:  # counting it in integers, LLVM packs a mask through memory
            counts = tl.where(counts, 1.0, 0.0)
        n = tl.sum(counts, 1, keep_dims=True).to(tl.int32)
    return n
