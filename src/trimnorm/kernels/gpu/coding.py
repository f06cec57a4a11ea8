"""`kernels.codes` on tiles.

At 8 bits the codes lie in x's order. At 4 bits two consecutive values of a channel share a byte,
and the bytes lie as (channels, pairs) if x is planar, and else as (pairs, channels).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimnorm.kernels import contract
from trimnorm.kernels.gpu import tiles
from trimnorm.kernels.gpu.entry import Job
from trimnorm.kernels.gpu.per_channel import Affine, Bounds, Stats, inward
from trimnorm.kernels.gpu.tiles import Share, load_row

FINEST_STEP, JUST_BELOW = tl.constexpr(contract.FINEST_STEP), tl.constexpr(contract.JUST_BELOW)
KNEE = tl.constexpr(contract.KNEE_DEVIATIONS)
FLOORED_KNEE = tl.constexpr(contract.FLOORED_KNEE_DEVIATIONS)


class Codebook(NamedTuple):
    """The codebook's rows, in the contract's order."""

    knee: tl.tensor
    split: tl.tensor
    pivot: tl.tensor
    step_below: tl.tensor
    step_above: tl.tensor
    first_kept: tl.tensor
    last_kept: tl.tensor
    centre: tl.tensor
    scale: tl.tensor
    shift: tl.tensor


@triton.jit
def measure_range(x: tl.tensor, held: tl.tensor, job: Job, TILE: tl.constexpr) -> None:
    """Leave the span's least and largest value in `job.extremes`, (spans, 2, C)."""
    own = job.own
    least = tl.full((TILE.width, TILE.length), float("inf"), tl.float32)
    largest = -least
    start = own.start
    while start < own.stop:
        offsets, owned = tiles.locate(own, start, TILE.length, TILE)
        values = tiles.load_tile(x, offsets, owned) if held is None else held
        least = tl.where(owned & (values < least), values, least)
        largest = tl.where(owned & (values > largest), values, largest)
        start += TILE.length
    found = tl.min(least, 1, keep_dims=True), tl.max(largest, 1, keep_dims=True)
    tiles.store_rows(job.extremes, 2 * tl.program_id(1), own, found)


@triton.jit
def _joined_range(job: Job, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    own = job.own
    least, largest = (
        load_row(job.extremes, 0, own, own.real),
        load_row(job.extremes, 1, own, own.real),
    )
    first = tl.full((), 1, tl.int32)
    while first < tl.num_programs(1):
        span = tl.minimum(first + tl.arange(0, TILE.parts)[None, :], tl.num_programs(1) - 1)
        lows = load_row(job.extremes, 2 * span, own, own.real)
        highs = load_row(job.extremes, 2 * span + 1, own, own.real)
        least = tl.minimum(least, tl.min(lows, 1, keep_dims=True))
        largest = tl.maximum(largest, tl.max(highs, 1, keep_dims=True))
        first += TILE.parts
    return least, largest


@triton.jit
def _compand(d: tl.tensor, knee: tl.tensor) -> tl.tensor:
    octaves = (tl.abs(d) + knee).to(tl.int32, bitcast=True) - knee.to(tl.int32, bitcast=True)
    return tl.where(d < 0, -octaves, octaves).to(tl.float32)


@triton.jit
def _clamp(value: tl.tensor, least: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Clamp a value, taking NaN to `largest`."""
    return tl.where(value < largest, tl.where(value > least, value, least), largest)


@triton.jit
def new_codebook(
    stats: Stats, affine: Affine, job: Job, OPTIONS: tl.constexpr, TILE: tl.constexpr
) -> Codebook:
    """As `codes.new_codebook`. Each span's program works out the same one."""
    CELLS: tl.constexpr = 2.0**OPTIONS.bits - 2 * OPTIONS.spare
    centre, scale, shift = affine.centre, affine.gain, affine.offset
    binds = stats.kept.var <= stats.everything.var * job.settings.variance_floor
    knee = tl.where(binds, FLOORED_KNEE, KNEE) / affine.inv_std
    direction = tl.where(scale < 0, -1.0, 1.0)
    least, largest = _joined_range(job, TILE)
    least, largest = (least - centre) * direction, (largest - centre) * direction
    least, largest = tl.minimum(least, largest), tl.maximum(least, largest)
    kink = tl.div_rn(OPTIONS.kink - shift, tl.abs(scale))
    second = tl.div_rn(OPTIONS.second_kink - shift, tl.abs(scale))
    pivot = _compand(_clamp(kink, least, largest), knee)
    gap = _compand(_clamp(second, least, largest), knee) - pivot
    below, above = pivot - _compand(least, knee), _compand(largest, knee) - pivot

    claim = tl.sqrt_rn(above + FINEST_STEP) * OPTIONS.favour
    share = claim / (claim + tl.sqrt_rn(below + FINEST_STEP))
    cells_above = _clamp(tl.floor(share * CELLS), 1.0, CELLS - 1)
    step_below = tl.maximum(below / (CELLS - 0.5 - cells_above), FINEST_STEP)
    step_above = tl.maximum(above / (cells_above - 0.5), FINEST_STEP)
    holds_second = (step_above <= gap) & (gap < above)
    step_above = tl.where(holds_second, gap / tl.floor(tl.div_rn(gap, step_above)), step_above)

    split, bounds = OPTIONS.spare + CELLS - cells_above, inward(stats.bounds)
    low = _compand(bounds.low - centre, knee) * direction - pivot
    high = _compand(bounds.high - centre, knee) * direction - pivot
    low = tl.floor(split + low / tl.where(low > 0, step_above, step_below))
    high = tl.floor(split + high / tl.where(high > 0, step_above, step_below))
    first = _clamp(tl.minimum(low, high), 1.0 * OPTIONS.spare, OPTIONS.spare + CELLS - 1)
    last = _clamp(tl.maximum(low, high), 1.0 * OPTIONS.spare, OPTIONS.spare + CELLS - 1)
    pivot, step_below, step_above = (
        pivot * direction,
        step_below * direction,
        step_above * direction,
    )
    return Codebook(knee, split, pivot, step_below, step_above, first, last, centre, scale, shift)


@triton.jit
def load_codebook(table: tl.tensor, own: Share) -> Codebook:
    return Codebook(
        load_row(table, contract.KNEE, own, own.real),
        load_row(table, contract.SPLIT, own, own.real),
        load_row(table, contract.PIVOT, own, own.real),
        load_row(table, contract.STEP_BELOW, own, own.real),
        load_row(table, contract.STEP_ABOVE, own, own.real),
        load_row(table, contract.FIRST_KEPT, own, own.real),
        load_row(table, contract.LAST_KEPT, own, own.real),
        load_row(table, contract.CENTRE, own, own.real),
        load_row(table, contract.SCALE, own, own.real),
        load_row(table, contract.SHIFT, own, own.real),
    )


@triton.jit
def encode(
    values: tl.tensor, z: tl.tensor, bounds: Bounds, book: Codebook, OPTIONS: tl.constexpr
) -> tl.tensor:
    """As `codes.encode`, in int32. `bounds` are float32."""
    is_above = z > OPTIONS.kink
    rate = tl.where(is_above, 1 / tl.abs(book.step_above), -1 / tl.abs(book.step_below))
    distance = tl.abs(_compand(values - book.centre, book.knee) - book.pivot)
    cells = tl.fma(distance, rate, tl.where(is_above, book.split, book.split - JUST_BELOW))
    cells = _clamp(cells, 1.0 * OPTIONS.spare, 2.0**OPTIONS.bits - 1 - OPTIONS.spare)
    up = tl.where(book.scale < 0, -1, 1)
    return cells.to(tl.int32) + tl.where(
        values > bounds.high, up, tl.where(values < bounds.low, -up, 0)
    )


@triton.jit
def decode(codes: tl.tensor, book: Codebook) -> tl.tensor:
    """The d in the middle of each code's cell. `codes` are float32."""
    cells = tl.where(codes > book.last_kept, codes - 1, codes)
    cells = tl.where(codes < book.first_kept, codes + 1, cells) - (book.split - 0.5)
    t = tl.fma(cells, tl.where(cells > 0, book.step_above, book.step_below), book.pivot)
    bits = tl.abs(t).to(tl.int32) + book.knee.to(tl.int32, bitcast=True)
    magnitude = bits.to(tl.float32, bitcast=True) - book.knee
    return tl.where(t < 0, -magnitude, magnitude)


@triton.jit
def _locate_pairs(
    own: Share, start: tl.tensor, LENGTH: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `tiles.locate`, for the bytes of 4-bit codes. A tile starts on an even value."""
    pair = start // 2 + tl.arange(0, LENGTH // 2)[None, :]
    if TILE.planar:
        offsets = own.channel * ((own.count + 1) // 2) + pair
    else:
        offsets = own.channel + pair * own.channels
    return offsets, own.real & (pair < (own.stop + 1) // 2)


@triton.jit
def store_codes(
    data: tl.tensor,
    codes: tl.tensor,
    own: Share,
    start: tl.tensor,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = codes.shape[1]
    if OPTIONS.bits == 8:
        offsets, owned = tiles.locate(own, start, LENGTH, TILE)
    else:
        offsets, owned = _locate_pairs(own, start, LENGTH, TILE)
        low, high = tl.split(tl.reshape(codes, (TILE.width, LENGTH // 2, 2)))
        codes = low | (high << 4)
    tl.store(data + offsets, codes.to(tl.uint8), owned)


@triton.jit
def load_codes(
    data: tl.tensor,
    own: Share,
    start: tl.tensor,
    LENGTH: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A tile of codes, as float32."""
    if OPTIONS.bits == 8:
        offsets, owned = tiles.locate(own, start, LENGTH, TILE)
        codes = tl.load(data + offsets, owned, other=0).to(tl.int32)
    else:
        offsets, owned = _locate_pairs(own, start, LENGTH, TILE)
        pairs = tl.load(data + offsets, owned, other=0).to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    return codes.to(tl.float32)
