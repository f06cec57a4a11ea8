"""The method's arithmetic on per-channel numbers: `kernels.channels`, for use inside a kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.contract import Settings, Tensors
from trimnorm.kernels.gpu import tiles
from trimnorm.kernels.gpu.entry import Job
from trimnorm.kernels.gpu.tiles import Share, load_row, widened

COLLAPSE_RATIO = tl.constexpr(contract.COLLAPSE_RATIO)


class Moments(NamedTuple):
    n: tl.tensor
    mean: tl.tensor
    var: tl.tensor


class Bounds(NamedTuple):
    low: tl.tensor
    high: tl.tensor


class Stats(NamedTuple):
    """The rows of `stats`, in the contract's order."""

    bounds: Bounds
    everything: Moments
    kept: Moments


class Affine(NamedTuple):
    """With d = x − centre in float32: x̂ = d·inv_std + lag, γ·(s·x̂ + m) + β = d·gain + offset.

    `centre` is μ′ rounded to float32; `lag` and `offset` make up for that rounding.
    """

    centre: tl.tensor
    inv_std: tl.tensor
    lag: tl.tensor
    gain: tl.tensor
    offset: tl.tensor


@triton.jit
def load_bounds(table: tl.tensor, own: Share) -> Bounds:
    return Bounds(
        load_row(table, contract.LOW, own, own.real), load_row(table, contract.HIGH, own, own.real)
    )


@triton.jit
def load_moments(table: tl.tensor, row: tl.tensor, own: Share, mask: tl.tensor) -> Moments:
    return Moments(
        load_row(table, row, own, mask),
        load_row(table, row + 1, own, mask),
        load_row(table, row + 2, own, mask),
    )


@triton.jit
def load_stats(table: tl.tensor, own: Share) -> Stats:
    return Stats(
        load_bounds(table, own),
        load_moments(table, contract.COUNT, own, own.real),
        load_moments(table, contract.KEPT, own, own.real),
    )


@triton.jit
def bounds_of(everything: Moments, settings: Settings) -> Bounds:
    reach = tl.sqrt(everything.var + settings.eps) * settings.threshold
    return Bounds(everything.mean - reach, everything.mean + reach)


@triton.jit
def inward(bounds: Bounds) -> Bounds:
    """The float32 bounds that keep exactly the float32 values that `bounds` keeps."""
    return Bounds(_rounded_up(bounds.low), -_rounded_up(-bounds.high))


@triton.jit
def _rounded_up(value: tl.tensor) -> tl.tensor:
    nearest = value.to(tl.float32)
    bits = nearest.to(tl.int32, bitcast=True)
    above = tl.where(bits < 0, bits - 1, bits + 1).to(tl.float32, bitcast=True)
    return tl.where(nearest.to(tl.float64) < value, above, nearest)


@triton.jit
def settle(everything: Moments, kept: Moments, bounds: Bounds, settings: Settings) -> Stats:
    """Apply the edge rules and the floor."""
    has_spread = (kept.n >= 2) & (kept.var - settings.eps >= 0)
    low = tl.where(has_spread, bounds.low, float("-inf"))
    high = tl.where(has_spread, bounds.high, float("inf"))
    n = tl.where(has_spread, kept.n, everything.n)
    mean = tl.where(has_spread, kept.mean, everything.mean)
    var = tl.where(has_spread, kept.var, everything.var)
    least = everything.var * settings.variance_floor
    return Stats(Bounds(low, high), everything, Moments(n, mean, tl.where(var < least, least, var)))


@triton.jit
def affine_of(kept: Moments, tensors: Tensors, job: Job) -> Affine:
    """Forward and backward both take these from here, so an activation sees the same z in both."""
    settings = job.settings
    centre = kept.mean.to(tl.float32)
    inv_std = tl.rsqrt(kept.var + settings.eps)
    lag = (centre.to(tl.float64) - kept.mean) * inv_std
    gain = inv_std * settings.target_std
    offset = lag * settings.target_std + settings.target_mean
    if tensors.weight is not None:
        gamma = tiles.load_strided(tensors.weight, job.strides[0], job.own)
        gain *= gamma
        offset *= gamma
    if tensors.bias is not None:
        offset += tiles.load_strided(tensors.bias, job.strides[1], job.own)
    return Affine(
        centre,
        inv_std.to(tl.float32),
        lag.to(tl.float32),
        gain.to(tl.float32),
        offset.to(tl.float32),
    )


@triton.jit
def update_running(kept: Moments, tensors: Tensors, job: Job) -> None:
    """Average μ′ and v′·k/(k − 1) into the folded buffers, where the result is finite."""
    own, running_mean, running_var = job.own, tensors.running_mean, tensors.running_var
    settings, mean_stride, var_stride = job.settings, job.strides[2], job.strides[3]
    momentum = tl.full((), job.momentum, tl.float64)
    old_mean = tiles.load_strided(running_mean, mean_stride, own)
    old_var = tiles.load_strided(running_var, var_stride, own)
    tl.debug_barrier()  # several threads read each number, and one of them then overwrites it
    unbiased = kept.var * kept.n / ((kept.n - 1) * settings.target_std * settings.target_std)
    var = tiles.rounded_for(running_var, old_var * (1 - momentum) + unbiased * momentum)
    mean = old_mean * (1 - momentum) + kept.mean * momentum
    if settings.target_mean != 0:  # roots and quotients are the dearest float64 arithmetic
        eps = tl.full((), settings.eps, tl.float64) / settings.target_std / settings.target_std
        offsets = tl.sqrt(old_var + eps) * (1 - momentum) - tl.sqrt(widened(var) + eps)
        mean += offsets * settings.target_mean
    mean = tiles.rounded_for(running_mean, mean)
    finite = (tl.abs(widened(mean)) < float("inf")) & (tl.abs(widened(var)) < float("inf"))
    usable = own.real & finite & (kept.n > 1)
    tl.store(running_mean + own.channel.to(tl.int64) * mean_stride, mean, usable)
    tl.store(running_var + own.channel.to(tl.int64) * var_stride, var, usable)


@triton.jit
def update_tally(stats: Stats, own: Share, tally: tl.tensor) -> None:
    everything, kept = stats.everything, stats.kept
    steps = load_row(tally, contract.STEPS, own, own.real)
    dropped = load_row(tally, contract.DROPPED, own, own.real)
    collapsed = load_row(tally, contract.COLLAPSED, own, own.real)
    tl.debug_barrier()  # as in `update_running`
    dropped += (everything.n - kept.n) / everything.n
    collapsed += (kept.var < everything.var * COLLAPSE_RATIO).to(tl.float64)
    tiles.store_rows(tally, contract.STEPS, own, (steps + 1, dropped, collapsed))
