"""The stages that carry numbers between a group norm's two jobs for one sample.

`sets` has a channel for each group, and no γ or β; `members` has the sample's own channels. A link
is a function of (sets, members, like, g). It reads the jobs before its loop over the channels: any
store might change them, for all that the compiler knows.
"""

import numpy as np

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu import table
from trimnorm.kernels.cpu.cells import coefficient, set_coefficient, total
from trimnorm.kernels.cpu.job import ABOVE_CENTRE, BELOW_CENTRE, SUM_ROWS, Job
from trimnorm.kernels.cpu.simd import Scalar, pointer, wide_zero


@inlined
def _channels_of(sets: Job, members: Job, g: int) -> range:
    size = members.channels // sets.channels
    return range(g * size, (g + 1) * size)


@inlined
def _parameter(address: int, like: Scalar, c: int, default: float) -> float:
    zero = wide_zero(like)
    return pointer(zero, address)[c] if address else type(zero)(default)


@inlined
def _set_total(job: Job, row: int, c: int, value: float) -> None:
    pointer(0.0, job.partials)[row * job.width + c] = value


@inlined
def spread_bounds(sets: Job, members: Job, like: Scalar, g: int) -> None:
    """Give a group's centre and bounds to each of its channels."""
    cells, width = pointer(wide_zero(like), members.table), members.width
    centre = coefficient(sets, like, table.CENTRE, g)
    lowest = coefficient(sets, like, table.LOWEST, g)
    highest = coefficient(sets, like, table.HIGHEST, g)
    for c in _channels_of(sets, members, g):
        cells[table.CENTRE * width + c] = centre
        cells[table.LOWEST * width + c] = lowest
        cells[table.HIGHEST * width + c] = highest


@inlined
def gather(sets: Job, members: Job, like: Scalar, g: int) -> None:
    """Add the channels' sums into their group's. They are all taken around one centre."""
    channels = _channels_of(sets, members, g)
    for row in range(SUM_ROWS):
        result = 0.0
        for c in channels:
            result += total(members, row, c)
        _set_total(sets, row, g, result)


@inlined
def gather_range(sets: Job, members: Job, like: Scalar, g: int) -> None:
    for row in BELOW_CENTRE, ABOVE_CENTRE:
        result = 0.0
        for c in _channels_of(sets, members, g):
            result = max(result, total(members, row, c))
        _set_total(sets, row, g, result)


@inlined
def spread_range(sets: Job, members: Job, like: Scalar, g: int) -> None:
    for row in table.LOWEST, table.HIGHEST, table.KNEE, table.LEAST, table.LARGEST:
        value = coefficient(sets, like, row, g)
        for c in _channels_of(sets, members, g):
            set_coefficient(members, like, row, c, value)


@inlined
def spread_affine(sets: Job, members: Job, like: Scalar, g: int) -> None:
    cells, width = pointer(wide_zero(like), members.table), members.width
    centre, weights, biases = coefficient(sets, like, table.CENTRE, g), members.weight, members.bias
    scale, shift = coefficient(sets, like, table.SCALE, g), coefficient(sets, like, table.SHIFT, g)
    for c in _channels_of(sets, members, g):
        weight = _parameter(weights, like, c, 1.0)
        cells[table.CENTRE * width + c] = centre
        cells[table.SCALE * width + c] = weight * scale
        cells[table.SHIFT * width + c] = weight * shift + _parameter(biases, like, c, 0.0)


@inlined
def gather_grad(sets: Job, members: Job, like: Scalar, g: int) -> None:
    """The set's Σ γ·g and Σ γ·g·d; and in `members.sums` this sample's ∂L/∂γ and ∂L/∂β."""
    scale, shift = coefficient(sets, like, table.SCALE, g), coefficient(sets, like, table.SHIFT, g)
    totals, width, weights = pointer(0.0, members.partials), members.width, members.weight
    shares, channels = pointer(0.0, members.sums), members.channels
    weighted_g = weighted_g_d = 0.0
    for c in _channels_of(sets, members, g):
        sum_g, sum_g_d, weight = totals[c], totals[width + c], _parameter(weights, like, c, 1.0)
        shares[c], shares[channels + c] = scale * sum_g_d + shift * sum_g, sum_g
        weighted_g, weighted_g_d = weighted_g + weight * sum_g, weighted_g_d + weight * sum_g_d
    _set_total(sets, 0, g, weighted_g)
    _set_total(sets, 1, g, weighted_g_d)


@inlined
def spread_slopes(sets: Job, members: Job, like: Scalar, g: int) -> None:
    """Give a group's slopes to each of its channels, divided by that channel's γ.

    A γ that is all but 0 is raised; see `groups.shared_sums`.
    """
    zero, channels = wide_zero(like), _channels_of(sets, members, g)
    cells, width, weights = pointer(zero, members.table), members.width, members.weight
    scale = coefficient(sets, like, table.SCALE, g)
    kept_slope = coefficient(sets, like, table.KEPT_SLOPE, g)
    kept_offset = coefficient(sets, like, table.KEPT_OFFSET, g)
    dropped_slope = coefficient(sets, like, table.DROPPED_SLOPE, g)
    dropped_offset = coefficient(sets, like, table.DROPPED_OFFSET, g)
    largest, limits = zero, np.finfo(type(zero))
    for c in channels:
        largest = max(largest, abs(_parameter(weights, like, c, 1.0)))
    least = largest * limits.eps * limits.eps
    for c in channels:
        weight = _parameter(weights, like, c, 1.0)
        weight = least if abs(weight) < least else weight
        inverse = type(zero)(1) / weight if abs(weight) >= limits.tiny else zero
        cells[table.SCALE * width + c] = weight * scale
        cells[table.KEPT_SLOPE * width + c] = kept_slope * inverse
        cells[table.KEPT_OFFSET * width + c] = kept_offset * inverse
        cells[table.DROPPED_SLOPE * width + c] = dropped_slope * inverse
        cells[table.DROPPED_OFFSET * width + c] = dropped_offset * inverse
