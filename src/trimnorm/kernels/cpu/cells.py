"""One channel's cell in each of a job's tables."""

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu.job import Job
from trimnorm.kernels.cpu.simd import Scalar, pointer, wide_zero


@inlined
def stat(job: Job, row: int, c: int) -> float:
    return pointer(0.0, job.stats)[row * job.channels + c]


@inlined
def set_stat(job: Job, row: int, c: int, value: float) -> None:
    pointer(0.0, job.stats)[row * job.channels + c] = value


@inlined
def coefficient(job: Job, like: Scalar, row: int, c: int) -> float:
    return pointer(wide_zero(like), job.table)[row * job.width + c]


@inlined
def set_coefficient(job: Job, like: Scalar, row: int, c: int, value: float) -> None:
    pointer(wide_zero(like), job.table)[row * job.width + c] = value


@inlined
def total(job: Job, row: int, c: int) -> float:
    """Return one channel's result of the last pass, from the joined partial sums."""
    return pointer(0.0, job.partials)[row * job.width + c]
