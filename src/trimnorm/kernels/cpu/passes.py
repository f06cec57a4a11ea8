"""What each pass over x does with one vector. `walks` takes it over a tensor in either layout.

With d = x − centre, a pass returns `sums` with this vector's terms added, lane by lane.
"""

import math
from typing import Any, NamedTuple

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu import simd
from trimnorm.kernels.cpu.activations import activate, below_activation
from trimnorm.kernels.cpu.simd import multiply_add, splat, where

Sums = tuple[Any, Any, Any]


class Operands(NamedTuple):
    """What a job's passes share. A tensor is an address, or 0 for none."""

    like: Any  # a value of the type in which x is stored
    x: int
    added: int
    out: int
    grad: int
    grad_residual: int
    activation: int
    from_output: int
    streams: int


class Coefficients(NamedTuple):
    """The rows of `table`, for the channel of each lane."""

    centre: Any
    lowest: Any
    highest: Any
    scale: Any
    shift: Any
    kept_slope: Any
    kept_offset: Any
    dropped_slope: Any
    dropped_offset: Any


class VectorSlice(NamedTuple):
    start: int
    lanes: int  # that hold values
    ahead: int  # the start of a vector that will be needed later


@inlined
def _get(call: Operands, tensor: int, at: VectorSlice, fill: Any) -> Any:
    values = simd.pointer(call.like, tensor)
    simd.prefetch(values, at.ahead)
    return simd.load(values, at.start, at.lanes, fill)


@inlined
def _put(call: Operands, tensor: int, at: VectorSlice, value: Any, streams: int) -> None:
    values = simd.pointer(call.like, tensor)
    if streams:
        simd.stream(values, at.start, value)
    else:
        simd.prefetch(values, at.ahead)
        simd.store(values, at.start, at.lanes, value)


@inlined
def sum_all(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ d and Σ d²."""
    d = _get(call, call.x, at, of.centre) - of.centre
    return sums[0] + d, multiply_add(d, d, sums[1]), sums[2]


@inlined
def sum_kept(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ f·d, Σ f·d² and Σ f."""
    x = _get(call, call.x, at, splat(call.like, math.nan))
    kept = (of.lowest <= x) & (x <= of.highest)
    d = where(kept, x - of.centre, splat(call.like, 0.0))
    count = where(kept, sums[2] + splat(call.like, 1.0), sums[2])
    return sums[0] + d, multiply_add(d, d, sums[1]), count


@inlined
def apply(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """out = activation(z + added)."""
    zero = splat(call.like, 0.0)
    z = multiply_add(_get(call, call.x, at, zero) - of.centre, of.scale, of.shift)
    if call.added:
        z = z + _get(call, call.added, at, zero)
    if call.activation:
        z = activate(call.activation, call.like, z)
    _put(call, call.out, at, z, call.streams)
    return sums


@inlined
def sum_grad(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ g and Σ g·d; after a residual, also grad_residual = g."""
    zero = splat(call.like, 0.0)
    g, d = _get(call, call.grad, at, zero), _get(call, call.x, at, of.centre) - of.centre
    if call.activation:
        z = multiply_add(d, of.scale, of.shift)
        if call.added:
            extra = _get(call, call.added, at, zero)
            z = extra if call.from_output else z + extra
        g = below_activation(call.activation, call.like, g, z)
        if call.added:
            _put(call, call.grad_residual, at, g, 0)  # the next pass reads it
    return sums[0] + g, multiply_add(g, d, sums[1]), sums[2]


@inlined
def apply_grad(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """out = ∂L/∂x."""
    zero = splat(call.like, 0.0)
    x, g = _get(call, call.x, at, zero), _get(call, call.grad_residual or call.grad, at, zero)
    d = x - of.centre
    if call.activation and not call.grad_residual:
        g = below_activation(call.activation, call.like, g, multiply_add(d, of.scale, of.shift))
    through_statistics = where(
        (of.lowest <= x) & (x <= of.highest),
        multiply_add(d, of.kept_slope, of.kept_offset),
        multiply_add(d, of.dropped_slope, of.dropped_offset),
    )
    _put(call, call.out, at, (g - through_statistics) * of.scale, call.streams)
    return sums
