"""The passes over x, for both layouts.

A pass covers one part of x: one channel if planar, some channels of a few rows if interleaved.
It cuts the part into runs, each some vectors at a fixed step. A planar run lies along a plane, and
all its lanes belong to one channel; an interleaved run goes down a few rows, with a channel a lane.

A run sums in x's own precision and is short; it then adds to float64 partial sums, lane by lane.
`like` is a value of the type in which x is stored.
"""

import math
from typing import Any, NamedTuple

from trimnorm.common.jit import compiled, inlined
from trimnorm.kernels.cpu import simd, table
from trimnorm.kernels.cpu.activations import activate, below_activation
from trimnorm.kernels.cpu.job import PARTIAL_ROWS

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
    width = simd.lanes_of(like) if job.plane > 1 else job.width
    return slot * PARTIAL_ROWS * width, width


def _pass(sums: int) -> Any:
    """Make a pass of a function of one run, which adds to so many partial sums."""
    height = SUMMING_RUN if sums else WRITING_RUN

    def define(body: Any) -> Any:
        body = inlined(body)

        @compiled
        def over_part(job: Any, like: Any, first: int, beyond: int, slot: int) -> None:
            rows, channels, plane, lanes = job.rows, job.channels, job.plane, simd.lanes_of(like)
            at, width = partials_of(job, like, slot)
            partials = simd.pointer(0.0, job.partials)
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

        return over_part

    return define


@inlined
def _fetch(job: Any, like: Any, run: Run, row: int) -> Any:
    cells, index = simd.pointer(simd.wide_zero(like), job.table), row * job.width + run.channel
    if run.planar:
        return simd.splat(like, cells[index])
    return simd.load(cells, index, run.lanes, simd.splat(like, 0.0))


@inlined
def _get(tensor: Any, run: Run, i: int, fill: Any) -> Any:
    simd.prefetch(tensor, i + run.ahead)
    return simd.load(tensor, i, run.stop - i if run.planar else run.lanes, fill)


@inlined
def _put(tensor: Any, run: Run, i: int, value: Any) -> None:
    simd.prefetch(tensor, i + run.ahead)
    simd.store(tensor, i, run.stop - i if run.planar else run.lanes, value)


@inlined
def _add(job: Any, run: Run, row: int, value: Any) -> None:
    simd.add_into(simd.pointer(0.0, job.partials), run.partials + row * run.partials_step, value)


@_pass(sums=2)
def sum_all(job: Any, like: Any, run: Run) -> None:
    """Σ d and Σ d²."""
    x, centre = simd.pointer(like, job.x), _fetch(job, like, run, table.CENTRE)
    total = squares = simd.splat(like, 0.0)
    for i in range(run.start, run.stop, run.step):
        d = _get(x, run, i, centre) - centre
        total, squares = total + d, simd.multiply_add(d, d, squares)
    _add(job, run, 0, total)
    _add(job, run, 1, squares)


@_pass(sums=3)
def sum_kept(job: Any, like: Any, run: Run) -> None:
    """Σ f·d, Σ f·d² and Σ f."""
    x, centre = simd.pointer(like, job.x), _fetch(job, like, run, table.CENTRE)
    lowest, highest = _fetch(job, like, run, table.LOWEST), _fetch(job, like, run, table.HIGHEST)
    total = squares = count = zero = simd.splat(like, 0.0)
    for i in range(run.start, run.stop, run.step):
        values = _get(x, run, i, simd.splat(like, math.nan))
        kept = (lowest <= values) & (values <= highest)
        d = simd.where(kept, values - centre, zero)
        total, squares = total + d, simd.multiply_add(d, d, squares)
        count = simd.where(kept, count + simd.splat(like, 1.0), count)
    _add(job, run, 0, total)
    _add(job, run, 1, squares)
    _add(job, run, 2, count)


@_pass(sums=0)
def apply(job: Any, like: Any, run: Run) -> None:
    """out = activation(z + added)."""
    x, out = simd.pointer(like, job.x), simd.pointer(like, job.out)
    activation, added = job.activation, job.added
    centre, zero = _fetch(job, like, run, table.CENTRE), simd.splat(like, 0.0)
    scale, shift = _fetch(job, like, run, table.SCALE), _fetch(job, like, run, table.SHIFT)
    for i in range(run.start, run.stop, run.step):
        z = simd.multiply_add(_get(x, run, i, zero) - centre, scale, shift)
        if added:
            z = z + _get(simd.pointer(like, added), run, i, zero)
        if activation:
            z = activate(activation, like, z)
        _put(out, run, i, z)


@_pass(sums=2)
def sum_grad(job: Any, like: Any, run: Run) -> None:
    """Σ g and Σ g·d; after a residual, also grad_residual = g."""
    x, grad = simd.pointer(like, job.x), simd.pointer(like, job.grad)
    grad_residual, from_output = simd.pointer(like, job.grad_residual), job.from_output
    centre, activation, added = _fetch(job, like, run, table.CENTRE), job.activation, job.added
    scale, shift = _fetch(job, like, run, table.SCALE), _fetch(job, like, run, table.SHIFT)
    total = products = zero = simd.splat(like, 0.0)
    for i in range(run.start, run.stop, run.step):
        g, d = _get(grad, run, i, zero), _get(x, run, i, centre) - centre
        if activation:
            z = simd.multiply_add(d, scale, shift)
            if added:
                extra = _get(simd.pointer(like, added), run, i, zero)
                z = extra if from_output else z + extra
            g = below_activation(activation, like, g, z)
            if added:
                _put(grad_residual, run, i, g)
        total, products = total + g, simd.multiply_add(g, d, products)
    _add(job, run, 0, total)
    _add(job, run, 1, products)


@_pass(sums=0)
def apply_grad(job: Any, like: Any, run: Run) -> None:
    """out = ∂L/∂x."""
    x, out, zero = simd.pointer(like, job.x), simd.pointer(like, job.out), simd.splat(like, 0.0)
    grad = simd.pointer(like, job.grad_residual if job.grad_residual else job.grad)
    activation = 0 if job.grad_residual else job.activation
    centre = _fetch(job, like, run, table.CENTRE)
    scale, shift = _fetch(job, like, run, table.SCALE), _fetch(job, like, run, table.SHIFT)
    lowest, highest = _fetch(job, like, run, table.LOWEST), _fetch(job, like, run, table.HIGHEST)
    kept_slope = _fetch(job, like, run, table.KEPT_SLOPE)
    kept_offset = _fetch(job, like, run, table.KEPT_OFFSET)
    dropped_slope = _fetch(job, like, run, table.DROPPED_SLOPE)
    dropped_offset = _fetch(job, like, run, table.DROPPED_OFFSET)
    for i in range(run.start, run.stop, run.step):
        values, g = _get(x, run, i, zero), _get(grad, run, i, zero)
        d = values - centre
        if activation:
            g = below_activation(activation, like, g, simd.multiply_add(d, scale, shift))
        through_statistics = simd.where(
            (lowest <= values) & (values <= highest),
            simd.multiply_add(d, kept_slope, kept_offset),
            simd.multiply_add(d, dropped_slope, dropped_offset),
        )
        _put(out, run, i, g * scale - through_statistics)
