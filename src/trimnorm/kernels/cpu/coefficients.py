"""The stages that turn one channel's statistics into the numbers that the passes use."""

import math

from trimnorm.common.jit import inlined
from trimnorm.kernels.contract import ALL_MEAN, ALL_VAR, COUNT, HIGH, KEPT, LOW, MEAN, VAR
from trimnorm.kernels.cpu import table
from trimnorm.kernels.cpu.cells import coefficient, set_coefficient, stat, total
from trimnorm.kernels.cpu.job import Job
from trimnorm.kernels.cpu.simd import Scalar, pointer, rounded_up, wide_zero


@inlined
def _inverse_std(job: Job, c: int) -> float:
    return 1 / math.sqrt(stat(job, VAR, c) + job.eps)


@inlined
def _weight(job: Job, like: Scalar, c: int) -> float:
    return pointer(wide_zero(like), job.weight)[c] if job.weight else 1.0


@inlined
def _mean_remainder(job: Job, like: Scalar, c: int) -> float:
    """What rounding took from μ′: at 10⁴ ± 10⁻² that is 5% of a deviation."""
    return stat(job, MEAN, c) - coefficient(job, like, table.CENTRE, c)


@inlined
def load_bounds(job: Job, like: Scalar, c: int) -> None:
    """Load the filter's bounds, rounded inward so that the passes' comparisons are exact."""
    set_coefficient(job, like, table.LOWEST, c, rounded_up(like, stat(job, LOW, c)))
    set_coefficient(job, like, table.HIGHEST, c, -rounded_up(like, -stat(job, HIGH, c)))


@inlined
def load_affine(job: Job, like: Scalar, c: int) -> None:
    weight = _weight(job, like, c)
    bias = pointer(wide_zero(like), job.bias)[c] if job.bias else 0.0
    scale = weight * job.target_std * _inverse_std(job, c)
    set_coefficient(job, like, table.CENTRE, c, stat(job, MEAN, c))
    set_coefficient(job, like, table.SCALE, c, scale)
    shift = weight * job.target_mean + bias - scale * _mean_remainder(job, like, c)
    set_coefficient(job, like, table.SHIFT, c, shift)


@inlined
def finish_grad(job: Job, like: Scalar, c: int) -> None:
    """Σ g and Σ g·x̂, and from them the gradients of γ and β."""
    sum_g = total(job, 0, c)
    centred = total(job, 1, c) - _mean_remainder(job, like, c) * sum_g
    sum_g_x_hat = centred * _inverse_std(job, c)
    sums, zero = pointer(0.0, job.sums), wide_zero(like)
    sums[c], sums[job.channels + c] = sum_g, sum_g_x_hat
    if job.grad_weight:
        pointer(zero, job.grad_weight)[c] = job.target_std * sum_g_x_hat + job.target_mean * sum_g
    if job.grad_bias:
        pointer(zero, job.grad_bias)[c] = sum_g


@inlined
def load_slopes(job: Job, like: Scalar, c: int) -> None:
    """What reaches x through the statistics is linear in d: one line if kept, one if dropped."""
    sums, inverse_std = pointer(0.0, job.sums), _inverse_std(job, c)
    # SCALE stays outside: with it, a slope goes as 1/v′, which can underflow float32.
    through_mean = sums[c] / stat(job, KEPT, c)
    through_var = inverse_std * sums[job.channels + c]
    if stat(job, VAR, c) <= job.variance_floor * stat(job, ALL_VAR, c):
        slope = dropped_slope = job.variance_floor * through_var / stat(job, COUNT, c)
        dropped_offset = slope * (coefficient(job, like, table.CENTRE, c) - stat(job, ALL_MEAN, c))
        offset = through_mean + dropped_offset
    else:
        slope, dropped_slope, dropped_offset = through_var / stat(job, KEPT, c), 0.0, 0.0
        offset = through_mean - slope * _mean_remainder(job, like, c)
    set_coefficient(job, like, table.KEPT_SLOPE, c, slope)
    set_coefficient(job, like, table.KEPT_OFFSET, c, offset)
    set_coefficient(job, like, table.DROPPED_SLOPE, c, dropped_slope)
    set_coefficient(job, like, table.DROPPED_OFFSET, c, dropped_offset)
