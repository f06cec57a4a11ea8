"""One channel's cell in each of a job's tables."""

from typing import Any

from trimnorm.common.jit import compiled, inlined
from trimnorm.kernels.cpu.job import PARTIAL_ROWS
from trimnorm.kernels.cpu.passes import partials_of
from trimnorm.kernels.cpu.simd import pointer, wide_zero


def each_channel(body: Any) -> Any:
    """Make a stage of a function of (job, like, channel, slot)."""
    body = inlined(body)

    @compiled
    def stage(job: Any, like: Any, first: int, stop: int, slot: int) -> None:
        for c in range(first, stop):
            body(job, like, c, slot)

    return stage


@inlined
def stat(job: Any, row: int, c: int) -> float:
    return pointer(0.0, job.stats)[row * job.channels + c]


@inlined
def set_stat(job: Any, row: int, c: int, value: float) -> None:
    pointer(0.0, job.stats)[row * job.channels + c] = value


@inlined
def coefficient(job: Any, like: Any, row: int, c: int) -> float:
    return pointer(wide_zero(like), job.table)[row * job.width + c]


@inlined
def set_coefficient(job: Any, like: Any, row: int, c: int, value: float) -> None:
    pointer(wide_zero(like), job.table)[row * job.width + c] = value


@inlined
def total(job: Any, like: Any, row: int, c: int, slot: int) -> float:
    """A row of partial sums, added in a fixed order: over lanes if planar, else over chunks."""
    at, width = partials_of(job, like, slot)
    if job.plane > 1:
        first, count, step = at + row * width, width, 1
    else:
        first, count, step = row * width + c, job.chunks, PARTIAL_ROWS * width
    result = 0.0
    for i in range(count):
        result += pointer(0.0, job.partials)[first + i * step]
    return result
