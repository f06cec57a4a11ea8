"""y = activation(γ·(s·x̂ + m) + β + residual), and all else that a forward pass leaves behind.

A tensor that a call does not have is None, which compiles its part of the kernel away.
"""

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.gpu.moments import join, load_padded, measure
from trimnorm.kernels.gpu.per_channel import (
    Affine,
    affine_of,
    bounds_of,
    inward,
    load_bounds,
    load_moments,
    settle,
    update_running,
    update_tally,
)
from trimnorm.kernels.gpu.tiles import (
    Share,
    kernel,
    load_tile,
    locate,
    rounded_for,
    share_of,
    store_rows,
)


@kernel
def forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    tally: tl.tensor,
    running_mean: tl.tensor,
    mean_stride: tl.tensor,
    running_var: tl.tensor,
    var_stride: tl.tensor,
    momentum_on_device: tl.tensor,
    momentum: tl.float64,
    last_parts: tl.tensor,
    parts: tl.tensor,
    FILTER: tl.constexpr,
    threshold: tl.float64,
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
    """A program that owns whole channels measures them itself.

    One that owns a span joins `last_parts`, (parts, 3, C): from `filter_kernel` with FILTER, else
    from `moments_kernel`. The first span's program writes the per-channel results.
    """
    own = share_of(count, channels, plane, span, TILE)
    held = None
    if TILE.held:
        offsets, owned = locate(own, own.start, TILE.length, TILE)
        held = load_padded(x, offsets, owned)

    if last_parts is None:
        everything = measure(x, held, None, own, TILE)
        bounds = bounds_of(everything, threshold, eps)
        kept = measure(x, held, inward(bounds), own, TILE) if FILTER else everything
    elif FILTER:
        # The first span's program may be writing these rows: n, μ and v with the same bits, and
        # the bounds, which no other program uses.
        everything = load_moments(stats, contract.COUNT, own, own.real)
        bounds = load_bounds(stats, own)
        kept = join(last_parts, 0, parts, own, TILE.parts)
    else:
        everything = join(last_parts, 0, parts, own, TILE.parts)
        bounds = bounds_of(everything, threshold, eps)
        kept = everything
    found = settle(everything, kept, bounds, eps, floor)
    affine = affine_of(
        found.kept, own, weight, weight_stride, bias, bias_stride, eps, target_mean, target_std
    )

    if tl.program_id(1) == 0:
        if tally is not None:
            update_tally(found, own, tally)
        if running_mean is not None:
            share = tl.full((), momentum, tl.float64)
            if momentum_on_device is not None:
                share = tl.load(momentum_on_device).to(tl.float64)
            update_running(
                found.kept,
                own,
                running_mean,
                mean_stride,
                running_var,
                var_stride,
                share,
                eps,
                target_mean,
                target_std,
            )
        store_rows(stats, contract.LOW, own, found.bounds)
        store_rows(stats, contract.COUNT, own, found.everything)
        store_rows(stats, contract.KEPT, own, found.kept)

    if TILE.held:
        _write_tile(held, residual, y, offsets, owned, affine, ACTIVATION)
    else:
        _write_span(x, residual, y, own, affine, ACTIVATION, TILE)


@kernel
def apply_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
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
    """Only the output, from finished `stats`."""
    own = share_of(count, channels, plane, span, TILE)
    kept = load_moments(stats, contract.KEPT, own, own.real)
    affine = affine_of(
        kept, own, weight, weight_stride, bias, bias_stride, eps, target_mean, target_std
    )
    _write_span(x, residual, y, own, affine, ACTIVATION, TILE)


@triton.jit
def _write_span(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    own: Share,
    affine: Affine,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = TILE.length * TILE.depth
    start = own.start
    while start < own.stop:
        offsets, owned = locate(own, start, LENGTH, TILE)
        _write_tile(load_tile(x, offsets, owned), residual, y, offsets, owned, affine, ACTIVATION)
        start += LENGTH


@triton.jit
def _write_tile(
    values: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    offsets: tl.tensor,
    owned: tl.tensor,
    affine: Affine,
    ACTIVATION: tl.constexpr,
) -> None:
    z = before_activation(values, affine)
    if residual is not None:
        z += load_tile(residual, offsets, owned)
    if ACTIVATION == "relu":
        z = tl.where(z <= 0, 0.0, z)  # NaN passes
    elif ACTIVATION == "silu":
        z *= tl.sigmoid(z)
    tl.store(y + offsets, rounded_for(y, z), owned)


@triton.jit
def before_activation(values: tl.tensor, affine: Affine) -> tl.tensor:
    return tl.fma(values - affine.centre, affine.gain, affine.offset)
