"""One channel's cell in each of a job's tables."""

from typing import Any

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu.simd import pointer, wide_zero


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
def total(job: Any, row: int, c: int) -> float:
    """One of the last pass's sums."""
    return pointer(0.0, job.partials)[row * job.width + c]
