"""What each pass over x does with one vector. `walks` takes it over a tensor in either layout.

With d = x − centre, a pass returns `sums` with this vector's terms added, lane by lane.
"""

import math
from typing import NamedTuple

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu import coding, simd
from trimnorm.kernels.cpu.activations import activate, below_activation
from trimnorm.kernels.cpu.simd import Scalar, Values, larger, multiply_add, splat, where

Sums = tuple[Values, Values, Values, Values, Values]  # as the rows of `Job.partials`


class Operands(NamedTuple):
    """The fields of `Job` that the passes read."""

    like: Scalar
    x: int
    added: int
    out: int
    grad: int
    grad_residual: int
    codes: int
    bits: int
    spare: int
    kink: float
    activation: int
    from_output: int
    streams: int


class Coefficients(NamedTuple):
    """The rows of `table`, for the channel of each lane."""

    centre: Values
    lowest: Values
    highest: Values
    scale: Values
    shift: Values
    kept_slope: Values
    kept_offset: Values
    dropped_slope: Values
    dropped_offset: Values
    code: tuple[Values, Values, Values, Values, Values]  # KNEE to ABOVE
    first_kept: Values
    last_kept: Values


class VectorSlice(NamedTuple):
    """The part of a tensor that one vector holds."""

    start: int
    lanes: int  # that hold values
    ahead: int  # the start of a vector that will be needed later
    padding: int  # unused 4-bit codes before it


@inlined
def _get(call: Operands, tensor: int, at: VectorSlice, fill: Values) -> Values:
    values = simd.pointer(call.like, tensor)
    simd.prefetch(values, at.ahead)
    return simd.load(values, at.start, at.lanes, fill)


@inlined
def _put(call: Operands, tensor: int, at: VectorSlice, value: Values, streams: int) -> None:
    values = simd.pointer(call.like, tensor)
    if streams:
        simd.stream(values, at.start, value)
    else:
        simd.prefetch(values, at.ahead)
        simd.store(values, at.start, at.lanes, value)


@inlined
def _address_of_codes(call: Operands, at: VectorSlice) -> int:
    halving = call.bits == 4
    simd.prefetch(simd.pointer(call.like, call.codes + (at.ahead >> halving)), 0)
    return call.codes + ((at.start + at.padding) >> halving)


@inlined
def _decoded(call: Operands, of: Coefficients, at: VectorSlice) -> tuple[Values, Values]:
    """d and the filter's mask. Lanes past the slice's end get some d near the channel's range."""
    address = _address_of_codes(call, at)
    codes = coding.load_bytes(address) if call.bits == 8 else coding.load_nibbles(address)
    not_below, not_above = of.first_kept <= codes, codes <= of.last_kept
    one, zero = splat(call.like, 1.0), splat(call.like, 0.0)
    cells = codes + where(not_below, zero, one) - where(not_above, zero, one)
    return coding.decode(cells, *of.code), not_below & not_above


@inlined
def sum_all(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ d and Σ d²."""
    d = _get(call, call.x, at, of.centre) - of.centre
    return sums[0] + d, multiply_add(d, d, sums[1]), sums[2], sums[3], sums[4]


@inlined
def sum_all_with_range(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ d, Σ d², and the largest −d and d."""
    x = _get(call, call.x, at, of.centre)
    d = x - of.centre
    below, above = larger(sums[3], of.centre - x), larger(sums[4], d)
    return sums[0] + d, multiply_add(d, d, sums[1]), sums[2], below, above


@inlined
def sum_kept(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ f·d, Σ f·d² and Σ f."""
    x = _get(call, call.x, at, splat(call.like, math.nan))
    kept = (of.lowest <= x) & (x <= of.highest)
    d = where(kept, x - of.centre, splat(call.like, 0.0))
    count = sums[2] + where(kept, splat(call.like, 1.0), splat(call.like, 0.0))
    return sums[0] + d, multiply_add(d, d, sums[1]), count, sums[3], sums[4]


@inlined
def _write_output(call: Operands, at: VectorSlice, z: Values) -> None:
    if call.added:
        z = z + _get(call, call.added, at, splat(call.like, 0.0))
    if call.activation:
        z = activate(call.activation, call.like, z)
    _put(call, call.out, at, z, call.streams)


@inlined
def apply(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """out = activation(z + added)."""
    d = _get(call, call.x, at, splat(call.like, 0.0)) - of.centre
    _write_output(call, at, multiply_add(d, of.scale, of.shift))
    return sums


@inlined
def apply_and_encode(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """As `apply`, and write the codes."""
    x = _get(call, call.x, at, splat(call.like, 0.0))
    d = x - of.centre
    z = multiply_add(d, of.scale, of.shift)
    first, last = splat(call.like, call.spare), splat(call.like, (1 << call.bits) - 1 - call.spare)
    cells = coding.encode(d, z, splat(call.like, call.kink), *of.code, first, last)
    codes = coding.mark_dropped(cells, x, of.lowest, of.highest, of.scale)
    coding.store_codes(_address_of_codes(call, at), call.bits, at.lanes, codes)
    _write_output(call, at, z)
    return sums


@inlined
def rebuild(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """As `apply`, from the codes."""
    _write_output(call, at, multiply_add(_decoded(call, of, at)[0], of.scale, of.shift))
    return sums


@inlined
def _sum_grad(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums, d: Values) -> Sums:
    zero = splat(call.like, 0.0)
    g = _get(call, call.grad, at, zero)
    if call.activation:
        z = multiply_add(d, of.scale, of.shift)
        if call.added:
            extra = _get(call, call.added, at, zero)
            z = extra if call.from_output else z + extra
        g = below_activation(call.activation, call.like, g, z)
        if call.added:
            _put(call, call.grad_residual, at, g, 0)  # the next pass reads it
    return sums[0] + g, multiply_add(g, d, sums[1]), sums[2], sums[3], sums[4]


@inlined
def sum_grad(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """Σ g and Σ g·d; after a residual, also grad_residual = g."""
    return _sum_grad(call, of, at, sums, _get(call, call.x, at, of.centre) - of.centre)


@inlined
def sum_grad_from_codes(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    return _sum_grad(call, of, at, sums, _decoded(call, of, at)[0])


@inlined
def _apply_grad(call: Operands, of: Coefficients, at: VectorSlice, d: Values, kept: Values) -> None:
    g = _get(call, call.grad_residual or call.grad, at, splat(call.like, 0.0))
    if call.activation and not call.grad_residual:
        g = below_activation(call.activation, call.like, g, multiply_add(d, of.scale, of.shift))
    through_statistics = where(
        kept,
        multiply_add(d, of.kept_slope, of.kept_offset),
        multiply_add(d, of.dropped_slope, of.dropped_offset),
    )
    _put(call, call.out, at, (g - through_statistics) * of.scale, call.streams)


@inlined
def apply_grad(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    """out = ∂L/∂x."""
    x = _get(call, call.x, at, splat(call.like, 0.0))
    _apply_grad(call, of, at, x - of.centre, (of.lowest <= x) & (x <= of.highest))
    return sums


@inlined
def apply_grad_from_codes(call: Operands, of: Coefficients, at: VectorSlice, sums: Sums) -> Sums:
    _apply_grad(call, of, at, *_decoded(call, of, at))
    return sums
