"""∂L/∂x = γ·s/√(v′ + eps) · [g − (f/k)·(Σ g + x̂·Σ g·x̂)], and the gradients of γ and β.

g is the output's gradient, taken back through the activation. The activation's input and the mask f
are computed again from x. With `extra` (see `Saved`), g is also written out as the residual's
gradient, and the second pass reads that.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.gpu.forward import before_activation
from trimnorm.kernels.gpu.per_channel import (
    Affine,
    Bounds,
    Stats,
    affine_of,
    inward,
    load_moments,
    load_stats,
)
from trimnorm.kernels.gpu.tiles import (
    Share,
    folded,
    kernel,
    load_row,
    load_tile,
    locate,
    rounded_for,
    share_of,
    store_rows,
)


class Pull(NamedTuple):
    """What the bracket takes from g: a line in x̂ for kept values, and the floor's line for all."""

    bounds: Bounds
    kept_slope: tl.tensor
    kept_level: tl.tensor
    floor_slope: tl.tensor
    floor_level: tl.tensor


@kernel
def sums_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    extra: tl.tensor,
    grad_residual: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    eps: tl.float64,
    target_mean: tl.float64,
    target_std: tl.float64,
    ACTIVATION: tl.constexpr,
    count: tl.tensor,
    channels: tl.tensor,
    plane: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Each span's Σ g and Σ g·x̂ into `out`, (splits, 2, C)."""
    own = share_of(count, channels, plane, span, TILE)
    kept = load_moments(stats, contract.KEPT, own, own.real)
    affine = affine_of(
        kept, own, weight, weight_stride, bias, bias_stride, eps, target_mean, target_std
    )
    sums = _sums_of_span(grad, x, extra, grad_residual, own, affine, ACTIVATION, TILE)
    store_rows(out, 2 * tl.program_id(1), own, sums)


@kernel
def backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    extra: tl.tensor,
    grad_residual: tl.tensor,
    stats: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    sum_parts: tl.tensor,
    parts: tl.tensor,
    FLOOR: tl.constexpr,
    floor: tl.float64,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    eps: tl.float64,
    target_mean: tl.float64,
    target_std: tl.float64,
    ACTIVATION: tl.constexpr,
    count: tl.tensor,
    channels: tl.tensor,
    plane: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Adds up `sum_parts`, (parts, 2, C); without them a program owns whole channels and sums."""
    own = share_of(count, channels, plane, span, TILE)
    found = load_stats(stats, own)
    affine = affine_of(
        found.kept, own, weight, weight_stride, bias, bias_stride, eps, target_mean, target_std
    )
    HELD: tl.constexpr = TILE.held and sum_parts is None
    if HELD:
        offsets, owned = locate(own, own.start, TILE.length, TILE)
        values, g = _load_pair(grad, x, extra, grad_residual, offsets, owned, affine, ACTIVATION)
        sum_g, sum_g_x_hat = _totals(g, tl.where(owned, g * _x_hat(values, affine), 0.0))
    elif sum_parts is None:
        sum_g, sum_g_x_hat = _sums_of_span(
            grad, x, extra, grad_residual, own, affine, ACTIVATION, TILE
        )
    else:
        part = tl.arange(0, TILE.parts)[None, :]
        there = own.real & (part < parts)
        sum_g, sum_g_x_hat = _totals(
            load_row(sum_parts, 2 * part, own, there), load_row(sum_parts, 2 * part + 1, own, there)
        )

    first = own.real & (tl.program_id(1) == 0)
    if grad_weight is not None:
        total = sum_g_x_hat * target_std + sum_g * target_mean
        tl.store(grad_weight + own.channel, rounded_for(grad_weight, total), first)
    if grad_bias is not None:
        tl.store(grad_bias + own.channel, rounded_for(grad_bias, sum_g), first)

    pull = _pull_of(found, affine, sum_g, sum_g_x_hat, floor, FLOOR)
    if HELD:
        _write_tile(values, g, grad_x, offsets, owned, affine, pull, FLOOR)
    elif extra is None:
        _write_span(grad, x, grad_x, own, affine, pull, ACTIVATION, FLOOR, TILE)
    else:
        tl.debug_barrier()  # other threads of this program wrote what this one now reads
        _write_span(grad_residual, x, grad_x, own, affine, pull, None, FLOOR, TILE)


@triton.jit
def _load_pair(
    grad: tl.tensor,
    x: tl.tensor,
    extra: tl.tensor,
    grad_residual: tl.tensor,
    offsets: tl.tensor,
    owned: tl.tensor,
    affine: Affine,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of x and of g, which is 0 where not owned."""
    values = load_tile(x, offsets, owned)
    g = load_tile(grad, offsets, owned)
    if ACTIVATION == "relu":
        z = before_activation(values, affine) if extra is None else load_tile(extra, offsets, owned)
        g = tl.where(z <= 0, 0.0, g)
    elif ACTIVATION == "silu":
        z = before_activation(values, affine)
        if extra is not None:
            z += load_tile(extra, offsets, owned)
        gate = tl.sigmoid(z)
        g = tl.where(owned, g * gate * (1 + z * (1 - gate)), 0.0)
    if extra is not None:
        tl.store(grad_residual + offsets, rounded_for(grad_residual, g), owned)
    return values, g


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
    grad: tl.tensor,
    x: tl.tensor,
    extra: tl.tensor,
    grad_residual: tl.tensor,
    own: Share,
    affine: Affine,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    LENGTH: tl.constexpr = TILE.length * ((TILE.depth + 1) // 2)  # two tensors are in flight
    sum_g = tl.full((TILE.width, TILE.length), 0, tl.float32)
    sum_g_x_hat = sum_g
    start = own.start
    while start < own.stop:
        offsets, owned = locate(own, start, LENGTH, TILE)
        values, g = _load_pair(grad, x, extra, grad_residual, offsets, owned, affine, ACTIVATION)
        sum_g += folded(g, TILE)
        sum_g_x_hat += folded(tl.where(owned, g * _x_hat(values, affine), 0.0), TILE)
        start += LENGTH
    return _totals(sum_g, sum_g_x_hat)


@triton.jit
def _pull_of(
    stats: Stats,
    affine: Affine,
    sum_g: tl.tensor,
    sum_g_x_hat: tl.tensor,
    floor: tl.tensor,
    FLOOR: tl.constexpr,
) -> Pull:
    everything, kept = stats.everything, stats.kept
    say = 1 / kept.n
    kept_slope = sum_g_x_hat * say
    floor_slope = tl.full(say.shape, 0, tl.float64)
    floor_level = floor_slope
    if FLOOR:
        # Where it binds, v′ = c·v follows every value, by (x − μ)/√(v′ + eps) = x̂ + gap.
        binds = kept.var <= everything.var * floor
        gap = (kept.mean - everything.mean) * affine.inv_std.to(tl.float64)
        kept_slope = tl.where(binds, 0.0, kept_slope)
        floor_slope = tl.where(binds, sum_g_x_hat * floor / everything.n, 0.0)
        floor_level = floor_slope * gap
    return Pull(
        inward(stats.bounds),
        kept_slope.to(tl.float32),
        (sum_g * say).to(tl.float32),
        floor_slope.to(tl.float32),
        floor_level.to(tl.float32),
    )


@triton.jit
def _write_span(
    grad: tl.tensor,
    x: tl.tensor,
    grad_x: tl.tensor,
    own: Share,
    affine: Affine,
    pull: Pull,
    ACTIVATION: tl.constexpr,
    FLOOR: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = TILE.length * ((TILE.depth + 1) // 2)
    start = own.start
    while start < own.stop:
        offsets, owned = locate(own, start, LENGTH, TILE)
        values, g = _load_pair(grad, x, None, None, offsets, owned, affine, ACTIVATION)
        _write_tile(values, g, grad_x, offsets, owned, affine, pull, FLOOR)
        start += LENGTH


@triton.jit
def _write_tile(
    values: tl.tensor,
    g: tl.tensor,
    grad_x: tl.tensor,
    offsets: tl.tensor,
    owned: tl.tensor,
    affine: Affine,
    pull: Pull,
    FLOOR: tl.constexpr,
) -> None:
    x_hat = _x_hat(values, affine)
    kept = (values >= pull.bounds.low) & (values <= pull.bounds.high)
    g = tl.where(kept, g - tl.fma(x_hat, pull.kept_slope, pull.kept_level), g)
    if FLOOR:
        g -= tl.fma(x_hat, pull.floor_slope, pull.floor_level)
    tl.store(grad_x + offsets, rounded_for(grad_x, g * affine.gain), owned)
