"""The stages that carry numbers between a group norm's two jobs for one sample.

`sets` has a channel for each group, and no γ or β; `members` has the sample's own channels. A link
is a function of (sets, members, like, g).
"""

from typing import Any

import numpy as np

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu import table
from trimnorm.kernels.cpu.cells import coefficient, set_coefficient, total
from trimnorm.kernels.cpu.job import PARTIAL_ROWS
from trimnorm.kernels.cpu.simd import pointer, wide_zero

_BOUNDS = table.CENTRE, table.LOWEST, table.HIGHEST
_LINES = table.KEPT_SLOPE, table.KEPT_OFFSET, table.DROPPED_SLOPE, table.DROPPED_OFFSET


@inlined
def _channels_of(sets: Any, members: Any, g: int) -> range:
    size = members.channels // sets.channels
    return range(g * size, (g + 1) * size)


@inlined
def _parameter(address: int, like: Any, c: int, default: float) -> float:
    return pointer(wide_zero(like), address)[c] if address else default


@inlined
def _set_total(job: Any, row: int, c: int, value: float) -> None:
    pointer(0.0, job.partials)[row * job.width + c] = value


@inlined
def spread_bounds(sets: Any, members: Any, like: Any, g: int) -> None:
    """And the centre."""
    for row in _BOUNDS:
        value = coefficient(sets, like, row, g)
        for c in _channels_of(sets, members, g):
            set_coefficient(members, like, row, c, value)


@inlined
def gather(sets: Any, members: Any, like: Any, g: int) -> None:
    """The channels' sums are around one centre, so they add up."""
    for row in range(PARTIAL_ROWS):
        result = 0.0
        for c in _channels_of(sets, members, g):
            result += total(members, row, c)
        _set_total(sets, row, g, result)


@inlined
def spread_affine(sets: Any, members: Any, like: Any, g: int) -> None:
    centre = coefficient(sets, like, table.CENTRE, g)
    scale, shift = coefficient(sets, like, table.SCALE, g), coefficient(sets, like, table.SHIFT, g)
    for c in _channels_of(sets, members, g):
        weight = _parameter(members.weight, like, c, 1.0)
        bias = _parameter(members.bias, like, c, 0.0)
        set_coefficient(members, like, table.CENTRE, c, centre)
        set_coefficient(members, like, table.SCALE, c, weight * scale)
        set_coefficient(members, like, table.SHIFT, c, weight * shift + bias)


@inlined
def gather_grad(sets: Any, members: Any, like: Any, g: int) -> None:
    """The set's Σ γ·g and Σ γ·g·d; and in `members.sums` this sample's ∂L/∂γ and ∂L/∂β."""
    scale, shift = coefficient(sets, like, table.SCALE, g), coefficient(sets, like, table.SHIFT, g)
    shares, weighted_g, weighted_g_d = pointer(0.0, members.sums), 0.0, 0.0
    for c in _channels_of(sets, members, g):
        sum_g, sum_g_d = total(members, 0, c), total(members, 1, c)
        shares[c], shares[members.channels + c] = scale * sum_g_d + shift * sum_g, sum_g
        weight = _parameter(members.weight, like, c, 1.0)
        weighted_g, weighted_g_d = weighted_g + weight * sum_g, weighted_g_d + weight * sum_g_d
    _set_total(sets, 0, g, weighted_g)
    _set_total(sets, 1, g, weighted_g_d)


@inlined
def spread_slopes(sets: Any, members: Any, like: Any, g: int) -> None:
    """Over each channel's γ, which is raised if it is all but 0; see `groups.shared_sums`."""
    largest, scale = 0.0, coefficient(sets, like, table.SCALE, g)
    for c in _channels_of(sets, members, g):
        largest = max(largest, abs(_parameter(members.weight, like, c, 1.0)))
    least = largest * np.finfo(type(wide_zero(like))).eps ** 2
    for c in _channels_of(sets, members, g):
        weight = _parameter(members.weight, like, c, 1.0)
        if abs(weight) < least:
            weight = least
            set_coefficient(members, like, table.SCALE, c, weight * scale)
        inverse = 1 / weight if weight else 0.0
        for row in _LINES:
            set_coefficient(members, like, row, c, coefficient(sets, like, row, g) * inverse)
