"""∂L/∂x = γ·s/√(v′ + eps) · [g − (f/k)·(Σ g + x̂·Σ g·x̂)], and the gradients of γ and β.

g is the output's gradient, taken back through the activation. The activation's input and the mask f
are computed again from x. With `added` (`Saved.extra`), g is also written out as the residual's
gradient, and the second pass reads that.

From codes, a tile's `values` are d, with a centre of 0. Its `marks`, which the bounds are compared
with, are then the codes; otherwise both are x.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.contract import Tensors
from trimnorm.kernels.gpu import coding, entry, per_channel, tiles
from trimnorm.kernels.gpu.activations import below_activation
from trimnorm.kernels.gpu.coding import Codebook
from trimnorm.kernels.gpu.entry import Job, has
from trimnorm.kernels.gpu.forward import before_activation
from trimnorm.kernels.gpu.per_channel import Affine, Bounds, Stats, affine_of, inward
from trimnorm.kernels.gpu.tiles import Share, load_row, rounded_for


class ThroughStatistics(NamedTuple):
    """What the bracket takes from g: a line in x̂ for kept values, and the floor's line for all.

    The levels take in `Affine.lag`, which spares the loop a register for each channel.
    """

    bounds: Bounds
    kept_slope: tl.tensor
    kept_level: tl.tensor
    floor_slope: tl.tensor
    floor_level: tl.tensor


@triton.jit
def backward_kernel(tensors: Tensors, job: Job, OPTIONS: tl.constexpr, TILE: tl.constexpr) -> None:
    """Takes its span's Σ g and Σ g·x̂, or adds up those in `sums`, (parts, 2, C).

    Unless it goes on to write ∂L/∂x, it leaves them as its own part of `sums`.
    """
    own = job.own
    kept = per_channel.load_moments(tensors.stats, contract.KEPT, own, own.real)
    affine = affine_of(kept, tensors, job)
    book = None
    if tensors.codes is not None:
        book = coding.load_codebook(tensors.codebook, own)
        affine = Affine(
            tl.zeros_like(book.centre), affine.inv_std, affine.lag, book.scale, book.shift
        )
    if TILE.held:
        offsets, owned = tiles.locate(own, own.start, TILE.length, TILE)
        values, marks = _load_x(tensors, book, own, own.start, TILE.length, OPTIONS, TILE)
        g = _load_g(tensors, values, offsets, owned, affine, job, OPTIONS)

    if not has(job, entry.MEASURE):
        sum_g, sum_g_x_hat = _sums_of_parts(tensors.sums, job, TILE)
    elif TILE.held:
        sum_g, sum_g_x_hat = _totals(g, tl.where(owned, g * _x_hat(values, affine), 0.0))
    else:
        sum_g, sum_g_x_hat = _sums_of_span(tensors, affine, book, job, OPTIONS, TILE)
    tl.debug_barrier()  # what follows overwrites `sums`, or reads the g that other threads wrote

    if has(job, entry.PARAMETERS) & (tl.program_id(1) == 0):
        if tensors.grad_weight is not None:
            total = sum_g_x_hat * job.settings.target_std + sum_g * job.settings.target_mean
            _store_gradient(tensors.grad_weight, own, total)
        if tensors.grad_bias is not None:
            _store_gradient(tensors.grad_bias, own, sum_g)

    if not has(job, entry.WRITE):
        tiles.store_rows(tensors.sums, 2 * tl.program_id(1), own, (sum_g, sum_g_x_hat))
    elif tensors.out is not None:
        found = per_channel.load_stats(tensors.stats, own)
        lines = _through_statistics(found, affine, book, sum_g, sum_g_x_hat, job, OPTIONS)
        if TILE.held:
            _write_tile(values, marks, g, tensors.out, offsets, owned, affine, lines, OPTIONS)
        else:
            _write_span(tensors, affine, book, lines, job, OPTIONS, TILE)


@triton.jit
def _store_gradient(pointer: tl.tensor, own: Share, value: tl.tensor) -> None:
    tl.store(pointer + own.channel, rounded_for(pointer, value), own.real)


@triton.jit
def _load_x(
    tensors: Tensors,
    book: Codebook,
    own: Share,
    start: tl.tensor,
    LENGTH: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's values and marks."""
    if book is None:
        offsets, owned = tiles.locate(own, start, LENGTH, TILE)
        values = tiles.load_tile(tensors.x, offsets, owned)
        marks = values
    else:
        marks = coding.load_codes(tensors.codes, own, start, LENGTH, OPTIONS, TILE)
        values = coding.decode(marks, book)
    return values, marks


@triton.jit
def _load_g(
    tensors: Tensors,
    values: tl.tensor,
    offsets: tl.tensor,
    owned: tl.tensor,
    affine: Affine,
    job: Job,
    OPTIONS: tl.constexpr,
) -> tl.tensor:
    """A tile of g, which is 0 where not owned."""
    g = tiles.load_tile(tensors.grad, offsets, owned)
    if tensors.added is not None:
        z = tiles.load_tile(tensors.added, offsets, owned)
        if not OPTIONS.from_output:
            z += before_activation(values, affine)
        g = below_activation(g, z, OPTIONS)
        tl.store(tensors.grad_residual + offsets, rounded_for(tensors.grad_residual, g), owned)
    elif has(job, entry.ACTIVATED):
        g = below_activation(g, before_activation(values, affine), OPTIONS)
    if not OPTIONS.from_output:  # a slope computed from padding may not be finite
        g = tl.where(owned, g, 0.0)
    return g


@triton.jit
def _x_hat(values: tl.tensor, affine: Affine) -> tl.tensor:
    return tl.fma(values - affine.centre, affine.inv_std, affine.lag)


@triton.jit
def _totals(g: tl.tensor, g_x_hat: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (
        tl.sum(g, 1, keep_dims=True).to(tl.float64),
        tl.sum(g_x_hat, 1, keep_dims=True).to(tl.float64),
    )


@triton.jit
def _sums_of_span(
    tensors: Tensors,
    affine: Affine,
    book: Codebook,
    job: Job,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    LENGTH: tl.constexpr = TILE.length * ((TILE.depth + 1) // 2)  # two tensors are in flight
    own = job.own
    sum_g = tl.full((TILE.width, TILE.length), 0, tl.float32)
    sum_g_x_hat = sum_g
    start = own.start
    while start < own.stop:
        offsets, owned = tiles.locate(own, start, LENGTH, TILE)
        values, _ = _load_x(tensors, book, own, start, LENGTH, OPTIONS, TILE)
        g = _load_g(tensors, values, offsets, owned, affine, job, OPTIONS)
        sum_g += tiles.folded(g, TILE)
        sum_g_x_hat += tiles.folded(tl.where(owned, g * _x_hat(values, affine), 0.0), TILE)
        start += LENGTH
    return _totals(sum_g, sum_g_x_hat)


@triton.jit
def _sums_of_parts(sums: tl.tensor, job: Job, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    sum_g = tl.full((TILE.width, TILE.parts), 0, tl.float64)
    sum_g_x_hat = sum_g
    first = tl.full((), 0, tl.int32)
    while first < job.parts:
        part = first + tl.arange(0, TILE.parts)[None, :]
        there = job.own.real & (part < job.parts)
        sum_g += load_row(sums, 2 * part, job.own, there)
        sum_g_x_hat += load_row(sums, 2 * part + 1, job.own, there)
        first += TILE.parts
    return _totals(sum_g, sum_g_x_hat)


@triton.jit
def _through_statistics(
    stats: Stats,
    affine: Affine,
    book: Codebook,
    sum_g: tl.tensor,
    sum_g_x_hat: tl.tensor,
    job: Job,
    OPTIONS: tl.constexpr,
) -> ThroughStatistics:
    everything, kept = stats.everything, stats.kept
    share = 1 / kept.n
    lag = affine.lag.to(tl.float64)
    kept_slope = sum_g_x_hat * share
    floor_slope = tl.full(share.shape, 0, tl.float64)
    floor_level = floor_slope
    if OPTIONS.floored:
        # Where it binds, v′ = c·v follows every value, by (x − μ)/√(v′ + eps) = x̂ + gap.
        binds = kept.var <= everything.var * job.settings.variance_floor
        gap = (kept.mean - everything.mean) * affine.inv_std.to(tl.float64)
        kept_slope = tl.where(binds, 0.0, kept_slope)
        floor_slope = tl.where(binds, sum_g_x_hat * job.settings.variance_floor / everything.n, 0.0)
        floor_level = floor_slope * (gap + lag)
    return ThroughStatistics(
        inward(stats.bounds) if book is None else Bounds(book.first_kept, book.last_kept),
        kept_slope.to(tl.float32),
        (sum_g * share + kept_slope * lag).to(tl.float32),
        floor_slope.to(tl.float32),
        floor_level.to(tl.float32),
    )


@triton.jit
def _write_span(
    tensors: Tensors,
    affine: Affine,
    book: Codebook,
    lines: ThroughStatistics,
    job: Job,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = TILE.length * ((TILE.depth + 1) // 2)
    start = job.own.start
    while start < job.own.stop:
        offsets, owned = tiles.locate(job.own, start, LENGTH, TILE)
        values, marks = _load_x(tensors, book, job.own, start, LENGTH, OPTIONS, TILE)
        if tensors.added is None:
            g = _load_g(tensors, values, offsets, owned, affine, job, OPTIONS)
        else:
            g = tiles.load_tile(tensors.grad_residual, offsets, owned)
        _write_tile(values, marks, g, tensors.out, offsets, owned, affine, lines, OPTIONS)
        start += LENGTH


@triton.jit
def _write_tile(
    values: tl.tensor,
    marks: tl.tensor,
    g: tl.tensor,
    grad_x: tl.tensor,
    offsets: tl.tensor,
    owned: tl.tensor,
    affine: Affine,
    lines: ThroughStatistics,
    OPTIONS: tl.constexpr,
) -> None:
    x_hat = (values - affine.centre) * affine.inv_std  # but for the lag
    kept = (marks >= lines.bounds.low) & (marks <= lines.bounds.high)
    g = tl.where(kept, g - tl.fma(x_hat, lines.kept_slope, lines.kept_level), g)
    if OPTIONS.floored:
        g -= tl.fma(x_hat, lines.floor_slope, lines.floor_level)
    tl.store(grad_x + offsets, rounded_for(grad_x, g * affine.gain), owned)
