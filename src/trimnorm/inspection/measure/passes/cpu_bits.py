"""`count_bits`, `find_peak` and the largest |x| in Numba, for contiguous float32 on the CPU.

Numba widens integers to 64 bits; the casts to int32 keep the vectors twice as long.
"""

from functools import partial

import numpy as np
from numpy import float32, int32
from torch import Tensor

from trimnorm.common.jit import serial_kernel
from trimnorm.inspection.measure.passes.reference import BitCounts
from trimnorm.inspection.measure.passes.threads import run_in_threads

_BLOCK = 1024  # values whose temporaries stay in L1
_NOT_A_NUMBER = 0x7FFF  # in both 16-bit formats

# Sizes as the bits of a float32, which sort as the sizes do.
_INFINITY = 0x7F800000
_FLOAT16_NORMAL, _FLOAT16_LARGEST, _FLOAT16_OVERFLOW = 0x38800000, 0x477FE000, 0x477FF000
_BFLOAT16_LARGEST, _BFLOAT16_OVERFLOW = 0x7F7F0000, 0x7F7F8000


def count_bits(x: Tensor, counts: BitCounts) -> None:
    """Add the finite values of `x` to `counts`."""
    bits = x.numpy().reshape(-1).view(np.int32)

    def count(first: int, last: int) -> tuple[np.ndarray, ...]:
        patterns = counts.patterns if first == 0 else np.zeros_like(counts.patterns)
        return patterns, *_count(bits[first:last], patterns, counts.half_seen)

    for patterns, overflow, noise in run_in_threads(count, bits.size, bits.size // 2):
        if patterns is not counts.patterns:
            counts.patterns += patterns
        counts.half_overflow += overflow
        counts.half_noise += noise


def largest_size(x: Tensor) -> float:
    """Return the largest |x|, which is an inf or a NaN if `x` holds one."""
    bits = x.numpy().reshape(-1).view(np.int32)
    parts = run_in_threads(
        lambda first, last: _largest(bits[first:last]), bits.size, bits.size // 32
    )
    return float(_as_float(max(parts)))


def find_peak(x: Tensor) -> tuple[float, int]:
    """Return the first finite value of largest size, and its flat index."""
    values = x.numpy().reshape(-1)
    bits = values.view(np.int32)
    parts = run_in_threads(partial(_peak_between, bits), bits.size, bits.size // 32)
    _, at = max(parts, key=lambda part: part[0])
    return float(values[at]), at


@serial_kernel
def _peak_between(bits: np.ndarray, first: int, last: int) -> tuple[int32, int]:
    """Return the bits of the largest finite size, and its first index in the range."""
    peak, at = int32(0), first
    for start in range(first, last, _BLOCK):
        block, largest = bits[start : min(start + _BLOCK, last)], int32(0)
        for i in range(block.size):
            size = int32(block[i] & 0x7FFFFFFF)
            largest = max(largest, size if size < int32(_INFINITY) else int32(0))
        if largest > peak:
            peak, at = largest, start
    while peak and (bits[at] & 0x7FFFFFFF) != peak:
        at += 1
    return peak, at


@serial_kernel
def _largest(bits: np.ndarray) -> int32:
    largest = int32(0)
    for i in range(bits.size):
        largest = max(largest, int32(bits[i] & 0x7FFFFFFF))
    return largest


@serial_kernel
def _count(
    bits: np.ndarray, patterns: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Work out a block's codes with vector instructions, then tally them one by one."""
    codes, errors = np.empty((3, _BLOCK), np.uint16), np.empty(_BLOCK, np.float32)
    pattern, half, bfloat = codes[0], codes[1], codes[2]
    seen_half, seen_bfloat = seen[0], seen[1]
    overflow, noise = np.zeros(2, np.int64), np.zeros(2)
    for start in range(0, bits.size, _BLOCK):
        block = bits[start : start + _BLOCK]
        for i in range(block.size):
            pattern[i] = (block[i] >> 16) | ((block[i] & 0xFFFF) != 0)
        overflow[0] += _to_float16(block, half, errors)
        noise[0] += _sum_of_squares(errors, block.size)
        overflow[1] += _to_bfloat16(block, bfloat, errors)
        noise[1] += _sum_of_squares(errors, block.size)
        for i in range(block.size):
            patterns[pattern[i]] += 1
            # Threads share these flags; writing only once keeps them from fighting over lines.
            if not seen_half[half[i]]:
                seen_half[half[i]] = True
            if not seen_bfloat[bfloat[i]]:
                seen_bfloat[bfloat[i]] = True
    return overflow, noise


@serial_kernel
def _as_float(bits: int32) -> float32:
    return int32(bits).view(float32)


@serial_kernel
def _sum_of_squares(values: np.ndarray, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += np.float64(values[i]) ** 2
    return total


@serial_kernel
def _to_float16(block: np.ndarray, codes: np.ndarray, errors: np.ndarray) -> int32:
    """Round with saturation, and return how many values would have overflowed."""
    overflow = int32(0)
    for i in range(block.size):
        size = int32(block[i] & 0x7FFFFFFF)
        finite = size < int32(_INFINITY)
        size = size if finite else int32(0)
        overflow = int32(overflow + (size >= int32(_FLOAT16_OVERFLOW)))
        size_in_range = min(size, int32(_FLOAT16_LARGEST))
        normal = int32((size_in_range + 0xFFF + ((size_in_range >> 13) & 1)) & ~0x1FFF)
        tiny_steps = np.rint(_as_float(min(size, int32(_FLOAT16_NORMAL))) * float32(2.0**24))
        tiny = size < int32(_FLOAT16_NORMAL)
        rounded = tiny_steps * float32(2.0**-24) if tiny else _as_float(normal)
        code = int32(tiny_steps) if tiny else int32((normal >> 13) - ((127 - 15) << 10))
        codes[i] = int32(code | ((block[i] >> 16) & 0x8000)) if finite else int32(_NOT_A_NUMBER)
        errors[i] = rounded - _as_float(size)
    return overflow


@serial_kernel
def _to_bfloat16(block: np.ndarray, codes: np.ndarray, errors: np.ndarray) -> int32:
    """Round with saturation, and return how many values would have overflowed."""
    overflow = int32(0)
    for i in range(block.size):
        size = int32(block[i] & 0x7FFFFFFF)
        finite = size < int32(_INFINITY)
        size = size if finite else int32(0)
        overflow = int32(overflow + (size >= int32(_BFLOAT16_OVERFLOW)))
        size_in_range = min(size, int32(_BFLOAT16_LARGEST))
        rounded = int32((size_in_range + 0x7FFF + ((size_in_range >> 16) & 1)) & ~0xFFFF)
        code = int32((rounded >> 16) | ((block[i] >> 16) & 0x8000))
        codes[i] = code if finite else int32(_NOT_A_NUMBER)
        errors[i] = _as_float(rounded) - _as_float(size)
    return overflow
