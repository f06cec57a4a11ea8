"""The passes over x, for both layouts.

A sweep covers one part of x: one channel if planar, some channels of a few rows if interleaved.
It cuts the part into runs, each some vectors at a fixed step. A planar run lies along a plane, and
all its lanes belong to one channel; an interleaved run goes down a few rows, with a channel a lane.

A run sums in x's own precision and is short; it then adds to float64 partial sums, lane by lane.
`like` is a value of the type in which x is stored.
"""

import math
from typing import Any, NamedTuple

from trimnorm.common.jit import compiled, inlined
from trimnorm.kernels.cpu.job import (
    CENTRE,
    DROPPED_OFFSET,
    DROPPED_SLOPE,
    HIGHEST,
    KEPT_OFFSET,
    KEPT_SLOPE,
    LOWEST,
    NO_ACTIVATION,
    PARTIAL_ROWS,
    RELU,
    SCALE,
    SHIFT,
    SILU,
)
from trimnorm.kernels.cpu.simd import (
    add_into,
    exp,
    lanes_of,
    load,
    multiply_add,
    pointer,
    prefetch,
    splat,
    store,
    where,
    wide_zero,
)

PLANAR_RUN = 1024  # values
PLANAR_AHEAD = 256  # values; from a short plane this reaches into the next channels
SUMMING_RUN = 8  # interleaved rows
WRITING_RUN = 4  # with no sums to pay for, fewer: the prefetcher has the output to follow too


class Run(NamedTuple):
    start: int
    stop: int
    step: int
    lanes: int
    channel: int  # the first one, if interleaved
    planar: bool
    partials: int  # where its first partial sum lies
    partials_step: int
    ahead: int  # from a vector to one that a later run will need


@inlined
def partials_of(job: Any, like: Any, slot: int) -> tuple[int, int]:
    """Where a chunk's, or if planar a thread's, partial sums start, and the length of a row."""
    width = lanes_of(like) if job.plane > 1 else job.width
    return slot * PARTIAL_ROWS * width, width


def _sweep(sums: int) -> Any:
    """Make a sweep of a function of one run, which adds to so many partial sums."""
    height = SUMMING_RUN if sums else WRITING_RUN

    def define(body: Any) -> Any:
        body = inlined(body)

        @compiled
        def sweep(job: Any, like: Any, first: int, beyond: int, slot: int) -> None:
            rows, channels, plane, lanes = job.rows, job.channels, job.plane, lanes_of(like)
            at, width = partials_of(job, like, slot)
            partials = pointer(0.0, job.partials)
            for row in range(sums):
                for i in range(0, lanes) if plane > 1 else range(first, beyond):
                    partials[at + row * width + i] = 0.0
            if plane > 1:
                for row in range(rows):
                    begin = (row * channels + first) * plane
                    for start in range(begin, begin + plane, PLANAR_RUN):
                        stop = min(start + PLANAR_RUN, begin + plane)
                        run = Run(start, stop, lanes, lanes, first, True, at, width, PLANAR_AHEAD)
                        body(job, like, run)
                return
            end, ahead = rows * (slot + 1) // job.chunks, height * channels
            for row in range(rows * slot // job.chunks, end, height):
                stop = min(row + height, end) * channels
                for c in range(first, beyond, lanes):
                    start, count = row * channels + c, min(lanes, channels - c)
                    run = Run(start, stop, channels, count, c, False, at + c, width, ahead)
                    body(job, like, run)

        return sweep

    return define


@inlined
def _fetch(job: Any, like: Any, run: Run, row: int) -> Any:
    table, index = pointer(wide_zero(like), job.table), row * job.width + run.channel
    if run.planar:
        return splat(like, table[index])
    return load(table, index, run.lanes, splat(like, 0.0))


@inlined
def _get(tensor: Any, run: Run, i: int, fill: Any) -> Any:
    prefetch(tensor, i + run.ahead)
    return load(tensor, i, run.stop - i if run.planar else run.lanes, fill)


@inlined
def _put(tensor: Any, run: Run, i: int, value: Any) -> None:
    prefetch(tensor, i + run.ahead)
    store(tensor, i, run.stop - i if run.planar else run.lanes, value)


@inlined
def _add(job: Any, run: Run, row: int, value: Any) -> None:
    add_into(pointer(0.0, job.partials), run.partials + row * run.partials_step, value)


@inlined
def _sigmoid(like: Any, z: Any) -> Any:
    one = splat(like, 1.0)
    return one / (one + exp(splat(like, 0.0) - z))


@inlined
def _below_activation(like: Any, activation: int, g: Any, z: Any) -> Any:
    zero, one = splat(like, 0.0), splat(like, 1.0)
    if activation == RELU:
        return where(z <= zero, zero, g)
    gate = _sigmoid(like, z)
    return g * gate * multiply_add(z, one - gate, one)


@_sweep(sums=2)
def sum_all(job: Any, like: Any, run: Run) -> None:
    """Σ d and Σ d²."""
    x, centre = pointer(like, job.x), _fetch(job, like, run, CENTRE)
    total = squares = splat(like, 0.0)
    for i in range(run.start, run.stop, run.step):
        d = _get(x, run, i, centre) - centre
        total, squares = total + d, multiply_add(d, d, squares)
    _add(job, run, 0, total)
    _add(job, run, 1, squares)


@_sweep(sums=3)
def sum_kept(job: Any, like: Any, run: Run) -> None:
    """Σ f·d, Σ f·d² and Σ f."""
    x, centre = pointer(like, job.x), _fetch(job, like, run, CENTRE)
    lowest, highest = _fetch(job, like, run, LOWEST), _fetch(job, like, run, HIGHEST)
    total = squares = count = zero = splat(like, 0.0)
    for i in range(run.start, run.stop, run.step):
        values = _get(x, run, i, splat(like, math.nan))
        kept = (lowest <= values) & (values <= highest)
        d = where(kept, values - centre, zero)
        total, squares = total + d, multiply_add(d, d, squares)
        count = where(kept, count + splat(like, 1.0), count)
    _add(job, run, 0, total)
    _add(job, run, 1, squares)
    _add(job, run, 2, count)


@_sweep(sums=0)
def apply(job: Any, like: Any, run: Run) -> None:
    """out = activation(z + added)."""
    x, out, added = pointer(like, job.x), pointer(like, job.out), job.added
    centre, activation, zero = _fetch(job, like, run, CENTRE), job.activation, splat(like, 0.0)
    scale, shift = _fetch(job, like, run, SCALE), _fetch(job, like, run, SHIFT)
    for i in range(run.start, run.stop, run.step):
        z = multiply_add(_get(x, run, i, zero) - centre, scale, shift)
        if added:
            z = z + _get(pointer(like, added), run, i, zero)
        if activation == RELU:
            z = where(z <= zero, zero, z)  # NaN passes
        elif activation == SILU:
            z = z * _sigmoid(like, z)
        _put(out, run, i, z)


@_sweep(sums=2)
def sum_grad(job: Any, like: Any, run: Run) -> None:
    """Σ g and Σ g·d; after a residual, also gated = g."""
    x, grad, gated = pointer(like, job.x), pointer(like, job.grad), pointer(like, job.gated)
    centre, activation, added = _fetch(job, like, run, CENTRE), job.activation, job.added
    scale, shift = _fetch(job, like, run, SCALE), _fetch(job, like, run, SHIFT)
    total = products = zero = splat(like, 0.0)
    for i in range(run.start, run.stop, run.step):
        g, d = _get(grad, run, i, zero), _get(x, run, i, centre) - centre
        if activation != NO_ACTIVATION:
            z = multiply_add(d, scale, shift)
            if added:
                extra = _get(pointer(like, added), run, i, zero)
                z = extra if activation == RELU else z + extra
            g = _below_activation(like, activation, g, z)
            if added:
                _put(gated, run, i, g)
        total, products = total + g, multiply_add(g, d, products)
    _add(job, run, 0, total)
    _add(job, run, 1, products)


@_sweep(sums=0)
def apply_grad(job: Any, like: Any, run: Run) -> None:
    """out = ∂L/∂x."""
    x, out, zero = pointer(like, job.x), pointer(like, job.out), splat(like, 0.0)
    grad = pointer(like, job.gated if job.gated else job.grad)
    activation = NO_ACTIVATION if job.gated else job.activation
    centre = _fetch(job, like, run, CENTRE)
    scale, shift = _fetch(job, like, run, SCALE), _fetch(job, like, run, SHIFT)
    lowest, highest = _fetch(job, like, run, LOWEST), _fetch(job, like, run, HIGHEST)
    kept_line = _fetch(job, like, run, KEPT_SLOPE), _fetch(job, like, run, KEPT_OFFSET)
    dropped_line = _fetch(job, like, run, DROPPED_SLOPE), _fetch(job, like, run, DROPPED_OFFSET)
    for i in range(run.start, run.stop, run.step):
        values, g = _get(x, run, i, zero), _get(grad, run, i, zero)
        d = values - centre
        if activation != NO_ACTIVATION:
            g = _below_activation(like, activation, g, multiply_add(d, scale, shift))
        through_statistics = where(
            (lowest <= values) & (values <= highest),
            multiply_add(d, kept_line[0], kept_line[1]),
            multiply_add(d, dropped_line[0], dropped_line[1]),
        )
        _put(out, run, i, g * scale - through_statistics)
