"""Where a program's data lies, and how it is read and written.

Values come as (width, length) tiles of float32, per-channel numbers as (width, 1) of float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Share(NamedTuple):
    """What one program owns: values `start` to `stop` of some channels."""

    channel: tl.tensor
    real: tl.tensor  # False where the last block reaches past the last channel
    start: tl.tensor
    stop: tl.tensor
    channels: tl.tensor
    plane: tl.tensor
    count: tl.tensor  # values of each channel, in all spans


@triton.jit
def share_of(
    count: tl.tensor, channels: tl.tensor, plane: tl.tensor, span: tl.tensor, TILE: tl.constexpr
) -> Share:
    INDEX: tl.constexpr = tl.int64 if TILE.wide else tl.int32
    count, channels = count.to(INDEX), channels.to(INDEX)
    plane, span = plane.to(INDEX), span.to(INDEX)
    channel = tl.program_id(0).to(INDEX) * TILE.width + tl.arange(0, TILE.width)[:, None]
    start = tl.program_id(1).to(INDEX) * span
    stop = tl.minimum(start + span, count)
    # These change no value. They show the compiler that it may load whole vectors.
    if TILE.planar:
        plane = plane // TILE.pack * TILE.pack
        start = start // TILE.pack * TILE.pack
        stop = stop // TILE.pack * TILE.pack
    else:
        channels = channels // TILE.pack * TILE.pack
    return Share(channel, channel < channels, start, stop, channels, plane, count)


@triton.jit
def locate(
    own: Share, start: tl.tensor, LENGTH: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of LENGTH values from `start` on, and which of them the program owns."""
    value = start + tl.arange(0, LENGTH)[None, :]
    if TILE.planar:
        other_planes = value // own.plane * ((own.channels - 1) * own.plane)
        offsets = own.channel * own.plane + (value + other_planes)
    else:
        offsets = own.channel + value * own.channels
    return offsets, own.real & (value < own.stop)


@triton.jit
def load_tile(pointer: tl.tensor, offsets: tl.tensor, owned: tl.tensor) -> tl.tensor:
    return tl.load(pointer + offsets, owned, other=0.0).to(tl.float32)


@triton.jit
def folded(tiles: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The sum of several tiles that were loaded as one. No value leaves its thread."""
    DEPTH: tl.constexpr = tiles.shape[1] // TILE.length
    return tl.sum(tl.reshape(tiles, (TILE.width, DEPTH, TILE.length)), 1)


@triton.jit
def load_row(table: tl.tensor, row: tl.tensor, own: Share, mask: tl.tensor) -> tl.tensor:
    """Load a row of a contiguous (rows, C) table, with 0 outside `mask`."""
    return tl.load(table + own.channels.to(tl.int64) * row + own.channel, mask, other=0.0)


@triton.jit
def store_rows(table: tl.tensor, first: tl.tensor, own: Share, rows: tl.tuple) -> None:
    for i in tl.static_range(len(rows)):
        tl.store(table + own.channels.to(tl.int64) * (first + i) + own.channel, rows[i], own.real)


@triton.jit
def load_strided(pointer: tl.tensor, stride: tl.tensor, own: Share) -> tl.tensor:
    """A parameter or buffer, of any float type."""
    return widened(tl.load(pointer + own.channel.to(tl.int64) * stride, own.real, other=0.0))


@triton.jit
def widened(value: tl.tensor) -> tl.tensor:
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def rounded_for(pointer: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`value` in the type that `pointer` holds."""
    TYPE: tl.constexpr = pointer.dtype.element_ty
    if tl.float64 != TYPE:
        value = value.to(tl.float32)
    if INTERPRETED and tl.bfloat16 == TYPE:
        # The interpreter truncates where a GPU rounds to nearest even.
        bits = value.to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        value = tl.where(value == value, bits.to(tl.float32, bitcast=True), value)
    return value.to(TYPE)
