"""y = activation(γ·(s·x̂ + m) + β + residual), and all else that a forward pass leaves behind.

A tensor that a call does not have is None, which compiles its part of the kernel away.
"""

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.contract import Tensors
from trimnorm.kernels.gpu import per_channel
from trimnorm.kernels.gpu.activations import activate
from trimnorm.kernels.gpu.entry import Job
from trimnorm.kernels.gpu.moments import join, load_padded, measure
from trimnorm.kernels.gpu.per_channel import Affine, inward
from trimnorm.kernels.gpu.tiles import Share, load_tile, locate, rounded_for, store_rows


@triton.jit
def forward_kernel(tensors: Tensors, job: Job, OPTIONS: tl.constexpr, TILE: tl.constexpr) -> None:
    """A program that owns whole channels measures them itself.

    One that owns a span joins `sums`, (parts, 3, C): from `filter_kernel` if filtered, else from
    `moments_kernel`. The first span's program writes the per-channel results.
    """
    x, stats, own = tensors.x, tensors.stats, job.own
    held = None
    if TILE.held:
        offsets, owned = locate(own, own.start, TILE.length, TILE)
        held = load_padded(x, offsets, owned)

    if tensors.sums is None:
        everything = measure(x, held, None, own, TILE)
        bounds = per_channel.bounds_of(everything, job.settings)
        kept = measure(x, held, inward(bounds), own, TILE) if OPTIONS.filtered else everything
    elif OPTIONS.filtered:
        # The first span's program may be writing these rows: n, μ and v with the same bits, and
        # the bounds, which no other program uses.
        everything = per_channel.load_moments(stats, contract.COUNT, own, own.real)
        bounds = per_channel.load_bounds(stats, own)
        kept = join(tensors.sums, 0, job.parts, own, TILE.parts)
    else:
        everything = join(tensors.sums, 0, job.parts, own, TILE.parts)
        bounds = per_channel.bounds_of(everything, job.settings)
        kept = everything
    found = per_channel.settle(everything, kept, bounds, job.settings)
    affine = per_channel.affine_of(found.kept, tensors, job)

    if tl.program_id(1) == 0:
        if tensors.tally is not None:
            per_channel.update_tally(found, own, tensors.tally)
        if tensors.running_mean is not None:
            per_channel.update_running(found.kept, tensors, job)
        store_rows(stats, contract.LOW, own, found.bounds)
        store_rows(stats, contract.COUNT, own, found.everything)
        store_rows(stats, contract.KEPT, own, found.kept)

    if tensors.out is not None:
        if TILE.held:
            _write_tile(held, tensors, offsets, owned, affine, OPTIONS)
        else:
            _write_span(tensors, own, affine, OPTIONS, TILE)


@triton.jit
def apply_kernel(tensors: Tensors, job: Job, OPTIONS: tl.constexpr, TILE: tl.constexpr) -> None:
    """Only the output, from finished `stats`."""
    kept = per_channel.load_moments(tensors.stats, contract.KEPT, job.own, job.own.real)
    _write_span(tensors, job.own, per_channel.affine_of(kept, tensors, job), OPTIONS, TILE)


@triton.jit
def _write_span(
    tensors: Tensors, own: Share, affine: Affine, OPTIONS: tl.constexpr, TILE: tl.constexpr
) -> None:
    LENGTH: tl.constexpr = TILE.length * TILE.depth
    start = own.start
    while start < own.stop:
        offsets, owned = locate(own, start, LENGTH, TILE)
        _write_tile(load_tile(tensors.x, offsets, owned), tensors, offsets, owned, affine, OPTIONS)
        start += LENGTH


@triton.jit
def _write_tile(
    values: tl.tensor,
    tensors: Tensors,
    offsets: tl.tensor,
    owned: tl.tensor,
    affine: Affine,
    OPTIONS: tl.constexpr,
) -> None:
    z = before_activation(values, affine)
    if tensors.added is not None:
        z += load_tile(tensors.added, offsets, owned)
    tl.store(tensors.out + offsets, rounded_for(tensors.out, activate(z, OPTIONS)), owned)


@triton.jit
def before_activation(values: tl.tensor, affine: Affine) -> tl.tensor:
    return tl.fma(values - affine.centre, affine.gain, affine.offset)
