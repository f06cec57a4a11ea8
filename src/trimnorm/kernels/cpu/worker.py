"""What one thread does for a job, compiled once per dtype and cached on disk."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types

from trimnorm.common import jit
from trimnorm.common.jit import cached, compiled
from trimnorm.kernels import activations, contract
from trimnorm.kernels.cpu import coefficients, passes, statistics
from trimnorm.kernels.cpu import job as stage
from trimnorm.kernels.cpu.job import JOB, MOST_LANES

# See `simd` for the half types.
STORED_AS = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.float16: np.int16,
    torch.bfloat16: np.uint16,
}


class Worker(NamedTuple):
    """A C function of (job, stages, thread, threads)."""

    address: int
    call: Callable[[bytes, int, int, int], None]
    code: Any  # keeps it loaded


@compiled
def _run_stages(job: Any, like: Any, stages: int, first: int, stop: int, slot: int) -> None:
    """For channels first to stop. `slot` is the chunk of rows or, if planar, the thread."""
    if stages & stage.PICK_CENTRE:
        statistics.pick_centre(job, like, first, stop, slot)
    if stages & stage.SUM_ALL:
        passes.sum_all(job, like, first, stop, slot)
    if stages & stage.FINISH_ALL:
        statistics.finish_all(job, like, first, stop, slot)
    if stages & stage.SET_BOUNDS:
        statistics.set_bounds(job, like, first, stop, slot)
    if stages & stage.LOAD_BOUNDS:
        coefficients.load_bounds(job, like, first, stop, slot)
    if stages & stage.SUM_KEPT:
        passes.sum_kept(job, like, first, stop, slot)
    if stages & stage.FINISH_KEPT:
        statistics.finish_kept(job, like, first, stop, slot)
    if stages & stage.SETTLE:
        statistics.settle(job, like, first, stop, slot)
    if stages & stage.LOAD_AFFINE:
        coefficients.load_affine(job, like, first, stop, slot)
    if stages & stage.APPLY:
        passes.apply(job, like, first, stop, slot)
    if stages & stage.SUM_GRAD:
        passes.sum_grad(job, like, first, stop, slot)
    if stages & stage.FINISH_GRAD:
        coefficients.finish_grad(job, like, first, stop, slot)
    if stages & stage.LOAD_SLOPES:
        coefficients.load_slopes(job, like, first, stop, slot)
    if stages & stage.APPLY_GRAD:
        passes.apply_grad(job, like, first, stop, slot)


@compiled
def _run_share(job: Any, like: Any, stages: int, thread: int, threads: int) -> None:
    if job.plane > 1:  # each channel goes through all stages while it is in cache
        for c in range(job.channels * thread // threads, job.channels * (thread + 1) // threads):
            _run_stages(job, like, stages, c, c + 1, thread)
    elif job.chunks > 1 and stages & stage.PASSES:  # that pass alone, shared out by chunks
        first, stop = job.chunks * thread // threads, job.chunks * (thread + 1) // threads
        # These two start where the pass before them ended, which is still in cache.
        backwards = stages & (stage.SUM_KEPT | stage.APPLY_GRAD)
        for i in range(stop - first):
            _run_stages(
                job, like, stages, 0, job.channels, stop - 1 - i if backwards else first + i
            )
    else:  # shared out by whole vectors of channels
        vectors = job.width // MOST_LANES
        first, stop = vectors * thread // threads, vectors * (thread + 1) // threads
        _run_stages(job, like, stages, first * MOST_LANES, min(stop * MOST_LANES, job.channels), 0)


@functools.cache
def worker_for(dtype: torch.dtype) -> Worker:
    like = STORED_AS[dtype](0)

    def work(job: Any, stages: int, thread: int, threads: int) -> None:
        _run_share(numba.carray(job, 1, JOB)[0], like, stages, thread, threads)

    # Numba's cache only watches this file, so the name stands for all that is compiled in.
    work.__qualname__ = f"work_{type(like).__name__}_{_source_digest()}"
    signature = types.void(types.voidptr, types.int64, types.int64, types.int64)
    code = cached(numba.cfunc, signature, error_model="numpy")(work)
    return Worker(code.address, code.ctypes, code)


def _source_digest() -> str:
    folder = Path(__file__).parent
    shared = [Path(inspect.getfile(module)) for module in (activations, contract, jit)]
    sources = [*sorted(folder.glob("*.py")), *shared]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
