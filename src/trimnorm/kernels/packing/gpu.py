"""The functions of `portable.py` as Triton kernels. Each reads its input once."""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from trimnorm.kernels.gpu.tiles import rounded_for
from trimnorm.kernels.packing import grid

_SLACK, _SMALLEST_STEP = tl.constexpr(grid.SLACK), tl.constexpr(grid.SMALLEST_STEP)
_INF = tl.constexpr(math.inf)
_FLAT = 4096  # values that one program of a mask's or positions' kernel owns


def pack_codes(x: Tensor, codes: Tensor, ranges: Tensor, bits: int, axis: int) -> None:
    _launch_on_tiles(_pack_codes, x, codes, ranges, bits, axis)


def unpack_codes(out: Tensor, codes: Tensor, ranges: Tensor, bits: int, axis: int) -> None:
    _launch_on_tiles(_unpack_codes, out, codes, ranges, bits, axis)


def pack_mask(x: Tensor, bits: Tensor, low: float, high: float) -> None:
    _launch(_pack_mask, triton.cdiv(len(x), _FLAT), x, bits, len(x), len(bits), low, high, _FLAT)


def unpack_mask(out: Tensor, bits: Tensor, off: float, on: float) -> None:
    _launch(_unpack_mask, triton.cdiv(len(out), _FLAT), out, bits, len(out), off, on, _FLAT)


def pack_positions(indices: Tensor, codes: Tensor, corners: Tensor, codes_of: Tensor) -> None:
    count, (_, windows, inner) = indices.numel(), indices.shape
    arguments = indices, codes, corners, codes_of, count, windows, inner, len(codes_of) - 1
    _launch(_pack_positions, triton.cdiv(count, _FLAT // 4), *arguments, _FLAT // 4)


def unpack_positions(out: Tensor, codes: Tensor, corners: Tensor, offsets: Tensor) -> None:
    count, (_, windows, inner) = out.numel(), out.shape
    arguments = out, codes, corners, offsets, count, windows, inner
    _launch(_unpack_positions, triton.cdiv(count, _FLAT // 4), *arguments, _FLAT // 4)


def _launch_on_tiles(
    kernel: Any, x: Tensor, codes: Tensor, ranges: Tensor, bits: int, axis: int
) -> None:
    """One program owns a tile of whole blocks, which it holds in registers."""
    rows, width = x.shape
    if axis == 0:
        height, length = grid.BLOCK, 32
    else:
        length = 64 if width <= 64 else grid.BLOCK
        height = 2048 // length
    programs = triton.cdiv(rows, height) * triton.cdiv(width, length)
    arguments = x, codes, ranges[0], ranges[1], rows, width, codes.shape[1]
    _launch(kernel, programs, *arguments, bits, axis, height, length, warps=4 if axis else 8)


def _launch(kernel: Any, programs: int, x: Tensor, *arguments: object, warps: int = 4) -> None:
    # Triton's interpreter computes in NumPy, which would warn of every inf and NaN.
    with torch.cuda.device(x.get_device()) if x.is_cuda else np.errstate(all="ignore"):
        # Without fused multiply-adds, packing and unpacking find the same grid.
        kernel[(programs,)](x, *arguments, num_warps=warps, enable_fp_fusion=False)


@triton.jit
def _tile(
    rows: tl.tensor,
    width: tl.tensor,
    AXIS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's rows, its first column, and the index and mask of its ranges."""
    across = tl.cdiv(width, LENGTH)
    band, strip = tl.program_id(0) // across, tl.program_id(0) % across
    row = band.to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    left = strip.to(tl.int64) * LENGTH
    if AXIS == 1:
        block, is_block = row * across + strip, row < rows
    else:
        column = left + tl.arange(0, LENGTH)[None, :]
        block, is_block = band.to(tl.int64) * width + column, column < width
    return row, left, block, is_block


@triton.jit
def _ceil(x: tl.tensor) -> tl.tensor:
    """Of a number that fits an int32. `tl.ceil` would flush a tiny positive one to zero."""
    whole = x.to(tl.int32).to(tl.float32)
    return tl.where(x > whole, whole + 1, whole)


@triton.jit
def _grid(
    least: tl.tensor, largest: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    origin = tl.minimum(tl.maximum(least, 0.0), largest)
    step = (largest * 0.5 - least * 0.5) * (2 / ((1 << BITS) - 2 - _SLACK))
    step = tl.maximum(step, _SMALLEST_STEP)
    inverse = tl.div_rn(1.0, step)
    return origin, step, inverse, _ceil((least - origin) * inverse)


@triton.jit
def _pack_codes(
    values: tl.tensor,
    codes: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    AXIS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    row, left, block, is_block = _tile(rows, width, AXIS, HEIGHT, LENGTH)
    column = left + tl.arange(0, LENGTH)[None, :]
    owned = (row < rows) & (column < width)
    x = tl.load(values + row * width + column, owned, other=_INF).to(tl.float32)
    finite = tl.abs(x) < _INF
    least = tl.min(tl.where(finite, x, _INF), AXIS, keep_dims=True)
    largest = tl.max(tl.where(finite, x, -_INF), AXIS, keep_dims=True)
    tl.store(lows + block, least, is_block)
    tl.store(highs + block, largest, is_block)
    origin, _, inverse, first = _grid(least, largest, BITS)
    found = tl.where(finite, _ceil((x - origin) * inverse) - first, (1 << BITS) - 1).to(tl.int32)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(found, (HEIGHT, LENGTH // 2, 2)))
        found = even | odd << 4
    byte = left // (8 // BITS) + tl.arange(0, LENGTH * BITS // 8)[None, :]
    tl.store(codes + row * row_bytes + byte, found.to(tl.uint8), (row < rows) & (byte < row_bytes))


@triton.jit
def _unpack_codes(
    values: tl.tensor,
    codes: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    AXIS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    row, left, block, is_block = _tile(rows, width, AXIS, HEIGHT, LENGTH)
    byte = left // (8 // BITS) + tl.arange(0, LENGTH * BITS // 8)[None, :]
    found = tl.load(codes + row * row_bytes + byte, (row < rows) & (byte < row_bytes), other=0)
    found = found.to(tl.int32)
    if BITS == 4:
        found = tl.interleave(found & 15, found >> 4)
    least = tl.load(lows + block, is_block, other=0.0)
    largest = tl.load(highs + block, is_block, other=0.0)
    origin, step, _, first = _grid(least, largest, BITS)
    x = (found.to(tl.float32) + (first - 0.5)) * step + origin
    x = tl.where(found == (1 << BITS) - 1, _INF - _INF, tl.minimum(tl.maximum(x, least), largest))
    column = left + tl.arange(0, LENGTH)[None, :]
    tl.store(values + row * width + column, rounded_for(values, x), (row < rows) & (column < width))


@triton.jit
def _pack_mask(
    values: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * LENGTH
    i = start + tl.arange(0, LENGTH)
    x = tl.load(values + i, i < count, other=0).to(tl.float32)
    is_set = tl.where((x <= low) | (x >= high), 0, 1)
    found = tl.sum(tl.reshape(is_set, (LENGTH // 8, 8)) << tl.arange(0, 8)[None, :], 1)
    byte = start // 8 + tl.arange(0, LENGTH // 8)
    tl.store(bits + byte, found.to(tl.uint8), byte < size)


@triton.jit
def _unpack_mask(
    values: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    off: tl.tensor,
    on: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * LENGTH
    byte = start // 8 + tl.arange(0, LENGTH // 8)
    found = tl.load(bits + byte, byte * 8 < count, other=0).to(tl.int32)
    is_set = tl.reshape(found[:, None] >> tl.arange(0, 8)[None, :] & 1, (LENGTH,))
    i = start + tl.arange(0, LENGTH)
    if values.dtype.element_ty == tl.uint8:  # bools
        tl.store(values + i, is_set.to(tl.uint8), i < count)
    else:
        tl.store(values + i, rounded_for(values, tl.where(is_set != 0, on, off)), i < count)


@triton.jit
def _pack_positions(
    indices: tl.tensor,
    codes: tl.tensor,
    corners: tl.tensor,
    codes_of: tl.tensor,
    count: tl.tensor,
    windows: tl.tensor,
    inner: tl.tensor,
    last: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * LENGTH + tl.arange(0, LENGTH)
    offset = tl.load(indices + i, i < count, other=0) - tl.load(corners + i // inner % windows)
    tl.store(codes + i, tl.load(codes_of + tl.minimum(tl.maximum(offset, 0), last)), i < count)


@triton.jit
def _unpack_positions(
    indices: tl.tensor,
    codes: tl.tensor,
    corners: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    windows: tl.tensor,
    inner: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * LENGTH + tl.arange(0, LENGTH)
    offset = tl.load(offsets + tl.load(codes + i, i < count, other=0).to(tl.int32))
    index = tl.load(corners + i // inner % windows) + offset
    tl.store(indices + i, tl.maximum(index, 0), i < count)
