"""y = activation(γ·(s·x̂ + m) + β + residual), and all else that a forward pass leaves behind.

A tensor that a call does not have is None, which compiles its part of the kernel away.
"""

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.contract import Tensors
from trimnorm.kernels.gpu import coding, entry, per_channel
from trimnorm.kernels.gpu.activations import activate
from trimnorm.kernels.gpu.coding import Codebook
from trimnorm.kernels.gpu.entry import Job, has
from trimnorm.kernels.gpu.moments import join, load_padded, measure
from trimnorm.kernels.gpu.per_channel import Affine, Bounds, Moments, Stats, inward
from trimnorm.kernels.gpu.tiles import load_tile, locate, rounded_for, store_rows


@triton.jit
def forward_kernel(tensors: Tensors, job: Job, OPTIONS: tl.constexpr, TILE: tl.constexpr) -> None:
    """Each stage leaves its span's moments in `sums`, (parts, STAT_ROWS, C), for the next to join.

    A program that owns whole channels runs every stage in one launch, and `sums` is `stats`. Either
    way, the first span's program writes the per-channel results.
    """
    x, stats, sums, own = tensors.x, tensors.stats, tensors.sums, job.own
    part = contract.STAT_ROWS * tl.program_id(1)
    held = None
    if TILE.held:
        offsets, owned = locate(own, own.start, TILE.length, TILE)
        held = load_padded(x, offsets, owned)

    if tensors.codes is not None and has(job, entry.RANGE):
        coding.measure_range(x, held, job, TILE)
        tl.debug_barrier()

    if has(job, entry.MEASURE):
        store_rows(sums, part + contract.COUNT, own, measure(x, held, None, own, TILE))
        tl.debug_barrier()

    if has(job, entry.FILTER):
        everything = join(sums, contract.COUNT, job, TILE)
        bounds = per_channel.bounds_of(everything, job.settings)
        if tl.program_id(1) == 0:  # so that all later work sees this very mask
            store_rows(stats, contract.LOW, own, bounds)
            store_rows(stats, contract.COUNT, own, everything)
        store_rows(sums, part + contract.KEPT, own, measure(x, held, inward(bounds), own, TILE))
        tl.debug_barrier()

    if has(job, entry.TOTAL | entry.WRITE):
        row = tl.where(has(job, entry.FILTERED), contract.KEPT, contract.COUNT)
        last = join(sums, row, job, TILE)
        if has(job, entry.TOTAL):
            # Only to be sent: FILTER has left the joined n, μ and v in `stats`, or will.
            store_rows(stats, row, own, last)
        else:
            found, affine = _conclude(last, tensors, job)
            book, limits = None, None
            if tensors.codes is not None:
                book = coding.new_codebook(found, affine, job, OPTIONS, TILE)
                limits = inward(found.bounds)
                if tl.program_id(1) == 0:
                    store_rows(tensors.codebook, 0, own, book)
            if tensors.out is not None:
                if TILE.held:
                    _write_tile(held, own.start, tensors, affine, book, limits, job, OPTIONS, TILE)
                else:
                    _write_span(tensors, affine, book, limits, job, OPTIONS, TILE)


@triton.jit
def rebuild_kernel(tensors: Tensors, job: Job, OPTIONS: tl.constexpr, TILE: tl.constexpr) -> None:
    """out = activation(d·SCALE + SHIFT), with its span's d from the codes."""
    own = job.own
    book = coding.load_codebook(tensors.codebook, own)
    LENGTH: tl.constexpr = TILE.length * ((TILE.depth + 1) // 2)
    start = own.start
    while start < own.stop:
        d = coding.decode(coding.load_codes(tensors.codes, own, start, LENGTH, OPTIONS, TILE), book)
        z = tl.fma(d, book.scale, book.shift)
        if has(job, entry.ACTIVATED):
            z = activate(z, OPTIONS)
        offsets, owned = locate(own, start, LENGTH, TILE)
        tl.store(tensors.out + offsets, rounded_for(tensors.out, z), owned)
        start += LENGTH


@triton.jit
def _conclude(kept: Moments, tensors: Tensors, job: Job) -> tuple[Stats, Affine]:
    stats, own = tensors.stats, job.own
    everything, endless = kept, tl.full(kept.n.shape, float("inf"), tl.float64)
    bounds = per_channel.Bounds(-endless, endless)
    if has(job, entry.FILTERED):
        # The first span's program may be writing these rows: n, μ and v with the same bits, and
        # the bounds, which change only where `settle` does not use them.
        everything = per_channel.load_moments(stats, contract.COUNT, own, own.real)
        bounds = per_channel.load_bounds(stats, own)
    found = per_channel.settle(everything, kept, bounds, job.settings)
    affine = per_channel.affine_of(found.kept, tensors, job)

    if tl.program_id(1) == 0:
        tl.debug_barrier()  # every thread has read the rows that change below
        if tensors.tally is not None:
            per_channel.update_tally(found, own, tensors.tally)
        if tensors.running_mean is not None:
            per_channel.update_running(found.kept, tensors, job)
        if job.steps is not None:
            tl.store(job.steps, tl.load(job.steps) + 1, tl.program_id(0) == 0)
        store_rows(stats, contract.LOW, own, found.bounds)
        store_rows(stats, contract.COUNT, own, found.everything)
        store_rows(stats, contract.KEPT, own, found.kept)
    return found, affine


@triton.jit
def _write_span(
    tensors: Tensors,
    affine: Affine,
    book: Codebook,
    bounds: Bounds,
    job: Job,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    TENSORS: tl.constexpr = 1 if tensors.added is None and tensors.codes is None else 2  # in flight
    LENGTH: tl.constexpr = TILE.length * (TILE.depth // TENSORS)
    own = job.own
    start = own.start
    while start < own.stop:
        offsets, owned = locate(own, start, LENGTH, TILE)
        values = load_tile(tensors.x, offsets, owned)
        _write_tile(values, start, tensors, affine, book, bounds, job, OPTIONS, TILE)
        start += LENGTH


@triton.jit
def _write_tile(
    values: tl.tensor,
    start: tl.tensor,
    tensors: Tensors,
    affine: Affine,
    book: Codebook,
    bounds: Bounds,
    job: Job,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write one tile's output and codes. `book` and `bounds` are None without codes."""
    offsets, owned = locate(job.own, start, values.shape[1], TILE)
    z = before_activation(values, affine)
    if tensors.codes is not None:
        codes = tl.where(owned, coding.encode(values, z, bounds, book, OPTIONS), 0)
        coding.store_codes(tensors.codes, codes, job.own, start, OPTIONS, TILE)
    if tensors.added is not None:
        z += load_tile(tensors.added, offsets, owned)
    if has(job, entry.ACTIVATED):
        z = activate(z, OPTIONS)
    tl.store(tensors.out + offsets, rounded_for(tensors.out, z), owned)


@triton.jit
def before_activation(values: tl.tensor, affine: Affine) -> tl.tensor:
    return tl.fma(values - affine.centre, affine.gain, affine.offset)
