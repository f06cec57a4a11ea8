"""The loops that take a stage over channels `first` to `stop`, one for each kind of stage.

Each is made for one stage and one type of x, so that nothing is left to decide inside it. A pass
sums short runs in x's own precision, and adds each run to the float64 partial sums of its chunk.
"""

import math
from collections.abc import Callable

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu import simd
from trimnorm.kernels.cpu.job import (
    ABOVE_CENTRE,
    BELOW_CENTRE,
    PARTIAL_ROWS,
    SUM_ROWS,
    Job,
    copy_of,
    job_at,
)
from trimnorm.kernels.cpu.passes import Channels, Operands, Sums, VectorSlice
from trimnorm.kernels.cpu.simd import Scalar

Walk = Callable[[object, int, int, int], None]  # of (job's address, first, stop, chunk)

PLANAR_RUN = 1024  # values
PLANAR_AHEAD = 512  # values; from a short plane this reaches into the next channels
SUMMING_RUN = 8  # interleaved rows
WRITING_RUN = 2  # with no sums to pay for, fewer
INTERLEAVED_AHEAD = 1024  # values beyond the next run's rows


def each_channel(body: Callable[..., None], like: Scalar) -> Walk:
    def walk(address: object, first: int, stop: int, chunk: int) -> None:
        job = copy_of(job_at(address))
        for c in range(first, stop):
            body(job, like, c)

    return walk


def planar(step: Callable[..., Sums], like: Scalar, summed: int, activation: int) -> Walk:
    """A vector lies along a plane, and all its lanes belong to one channel."""

    def walk(address: object, first: int, stop: int, chunk: int) -> None:
        job = copy_of(job_at(address))
        call, lanes, zero = _operands(job, like, activation), simd.lanes_of(like), _zeros(like)
        rows, channels, plane = job.rows, job.channels, job.plane
        odd = plane % 2 if job.bits == 4 else 0
        # AMD's masked stores are slow, so a plane ends on a whole vector that repeats some values.
        overlaps = not (summed or odd) and plane >= lanes
        # A pass over values that are in cache already fetches the next block, to keep memory busy.
        ahead = job.block * plane if summed in (0, SUM_ROWS) else PLANAR_AHEAD
        _clear(job, summed, first, stop, 0)
        for c in range(first, stop):
            of = Channels(job.table, job.width, c, 0)
            # Two sets of sums, so that a vector need not wait for the one before it.
            sums, others, taken = zero, zero, 0
            for row in range(rows):
                i, padding = (row * channels + c) * plane, (row * channels + c) * odd
                plane_end = i + plane
                while i < plane_end:
                    end = min(i + PLANAR_RUN, plane_end)
                    taken += end - i + lanes
                    while i + 2 * lanes <= end:
                        sums = step(call, of, VectorSlice(i, lanes, i + ahead, padding), sums)
                        others = step(
                            call,
                            of,
                            VectorSlice(i + lanes, lanes, i + lanes + ahead, padding),
                            others,
                        )
                        i += 2 * lanes
                    while i < end:
                        if overlaps and i + lanes > end:
                            i = end - lanes
                        sums = step(call, of, VectorSlice(i, end - i, i + ahead, padding), sums)
                        i += lanes
                    if summed and (taken >= PLANAR_RUN or (i >= plane_end and row == rows - 1)):
                        _add_lanes(job, summed, c, sums, others)
                        sums, others, taken = zero, zero, 0

    return walk


def interleaved(step: Callable[..., Sums], like: Scalar, summed: int, activation: int) -> Walk:
    """A vector lies along a row, with a channel in each lane. A run goes down a few rows."""
    height = SUMMING_RUN if summed else WRITING_RUN

    def walk(address: object, first: int, stop: int, chunk: int) -> None:
        job = copy_of(job_at(address))
        call, lanes, channels = _operands(job, like, activation), simd.lanes_of(like), job.channels
        # A run jumps between rows, which the processor cannot follow. So the runs fetch the rows to
        # come in the order of their addresses; or, of a part of each row, just what lies below.
        lead, across, down = INTERLEAVED_AHEAD, height, lanes
        if stop - first < channels:
            lead, across, down = 0, 1, channels
        odd = channels % 2 if job.bits == 4 else 0

        def run(row: int, rows: int, c: int, count: int) -> None:
            of, sums = Channels(job.table, job.width, c, count), _zeros(like)
            start, ahead = row * channels + c, (row + height) * channels + lead + c * across
            for i in range(rows):
                at = VectorSlice(start + i * channels, count, ahead + i * down, (row + i) * odd)
                sums = step(call, of, at, sums)
            _add_run(job, summed, chunk, c, sums)

        _clear(job, summed, first, stop, chunk)
        end = job.rows * (chunk + 1) // job.chunks
        for row in range(job.rows * chunk // job.chunks, end, height):
            c = first
            while row + height <= end and c + lanes <= stop:  # constants, so that LLVM unrolls it
                run(row, height, c, lanes)
                c += lanes
            while c < stop:
                run(row, min(height, end - row), c, min(lanes, channels - c))
                c += lanes

    return walk


def join_chunks(address: object, first: int, stop: int, summed: int) -> None:
    """Join the other chunks' first `summed` partial results to those of the first, in order."""
    job = copy_of(job_at(address))
    partials, lanes, zero = simd.pointer(0.0, job.partials), simd.lanes_of(0.0), simd.splat(0.0, 0)
    for chunk in range(1, job.chunks):
        for row in range(summed):
            source, target = (chunk * PARTIAL_ROWS + row) * job.width, row * job.width
            for c in range(first, stop, lanes):
                part = simd.load(partials, source + c, lanes, zero)
                if row < SUM_ROWS:
                    simd.add_into(partials, target + c, part)
                else:
                    simd.larger_into(partials, target + c, part)


@inlined
def _operands(job: Job, like: Scalar, activation: int) -> Operands:
    tensors = job.x, job.added, job.out, job.grad, job.grad_residual, job.codes
    streams = job.streams if job.out % simd.VECTOR_BYTES == 0 else 0
    filters = job.threshold < math.inf
    return Operands(
        like, *tensors, job.bits, job.spare, job.kink, activation, job.from_output, streams, filters
    )


@inlined
def _zeros(like: Scalar) -> Sums:
    zero = simd.splat(like, 0.0)
    return zero, zero, zero, zero, zero


@inlined
def _clear(job: Job, summed: int, first: int, stop: int, chunk: int) -> None:
    partials, width = simd.pointer(0.0, job.partials), job.width
    for row in range(chunk * PARTIAL_ROWS, chunk * PARTIAL_ROWS + summed):
        for c in range(first, stop):
            partials[row * width + c] = 0.0


@inlined
def _add_lanes(job: Job, summed: int, c: int, sums: Sums, others: Sums) -> None:
    partials = simd.pointer(0.0, job.partials)
    partials[c] += simd.sum_of_lanes(sums[0] + others[0])
    partials[job.width + c] += simd.sum_of_lanes(sums[1] + others[1])
    if summed > 2:
        partials[2 * job.width + c] += simd.sum_of_lanes(sums[2] + others[2])
    if summed > SUM_ROWS:
        below, above = BELOW_CENTRE * job.width + c, ABOVE_CENTRE * job.width + c
        partials[below] = max(
            partials[below], simd.largest_of_lanes(simd.larger(sums[3], others[3]))
        )
        partials[above] = max(
            partials[above], simd.largest_of_lanes(simd.larger(sums[4], others[4]))
        )


@inlined
def _add_run(job: Job, summed: int, chunk: int, c: int, sums: Sums) -> None:
    partials, at = simd.pointer(0.0, job.partials), chunk * PARTIAL_ROWS * job.width + c
    if summed:
        simd.add_into(partials, at, sums[0])
        simd.add_into(partials, at + job.width, sums[1])
    if summed > 2:
        simd.add_into(partials, at + 2 * job.width, sums[2])
    if summed > SUM_ROWS:
        simd.larger_into(partials, at + BELOW_CENTRE * job.width, sums[3])
        simd.larger_into(partials, at + ABOVE_CENTRE * job.width, sums[4])
