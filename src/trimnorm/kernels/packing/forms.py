"""What a tensor is packed into: codes for its values, a mask of bits, or pooling positions.

Each form takes a dense tensor, that is, one without gaps or overlaps in any order of dimensions.
It unpacks to a flat tensor in the order of that memory, on the backend that packed it.
"""

import functools
import importlib
import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from trimnorm.kernels import dispatch
from trimnorm.kernels.packing.grid import BLOCK

_MODULES = {"numba": "cpu", "triton": "gpu", "torch": "portable", "reference": "portable"}
_SHORTEST_LINE = 32  # values; kernels waste lanes on shorter lines


class Codes:
    """A float32, float16 or bfloat16 tensor in 8 or 4 bits, on the grid of `grid.py`.

    The kernels see its memory as a matrix. Where a channel's values are neighbours, as in NCHW,
    blocks lie along the rows (axis 1). Otherwise they lie down the columns (axis 0).

    Args:
        x: The tensor to pack.
        bits: 8 or 4. With 4, two neighbours in a row share a byte, the first in its low half.
        channel_dim: No block mixes values from different indices of this dimension.
    """

    def __init__(self, x: Tensor, bits: int, channel_dim: int) -> None:
        channels = x.shape[channel_dim]
        plane = x.stride(channel_dim) if channels > 1 else x.numel()
        rows = x.numel() // (channels * plane)
        if plane >= min(rows, _SHORTEST_LINE):
            self.axis, rows, width = 1, rows * channels, plane
            blocks = rows, math.ceil(width / BLOCK)
        else:
            self.axis, width = 0, channels * plane
            while width < _SHORTEST_LINE and rows % 2 == 0 and rows > BLOCK:
                rows, width = rows // 2, width * 2  # each column is still of one channel
            blocks = math.ceil(rows / BLOCK), width
        self.bits, self.shape, self.dtype, self.kernels = bits, (rows, width), x.dtype, _kernels(x)
        self.codes = x.new_empty((rows, math.ceil(width * bits / 8)), dtype=torch.uint8)
        self.ranges = x.new_empty((2, *blocks), dtype=torch.float32)  # least, then largest
        self.nbytes = self.codes.nbytes + self.ranges.nbytes
        matrix = x.as_strided(self.shape, (width, 1))
        self.kernels.pack_codes(matrix, self.codes, self.ranges, bits, self.axis)

    def unpack(self) -> Tensor:
        out = self.codes.new_empty(self.shape, dtype=self.dtype)
        self.kernels.unpack_codes(out, self.codes, self.ranges, self.bits, self.axis)
        return out.view(-1)


class Mask:
    """One bit for each value of a float or bool tensor: clear where x ≤ low or x ≥ high.

    Args:
        x: The tensor to pack.
        low: The lower bound.
        high: The upper bound, or NaN for none.
    """

    def __init__(self, x: Tensor, low: float = 0.0, high: float = math.nan) -> None:
        self.count, self.dtype, self.kernels = x.numel(), x.dtype, _kernels(x)
        self.bits = x.new_empty(2 * math.ceil(self.count / 16), dtype=torch.uint8)
        self.nbytes = self.bits.nbytes
        self.kernels.pack_mask(_as_numbers(x.as_strided((self.count,), (1,))), self.bits, low, high)

    def unpack(self, off: float = 0.0, on: float = 1.0) -> Tensor:
        """Return `on` where the bit is set and `off` elsewhere."""
        out = self.bits.new_empty(self.count, dtype=self.dtype)
        self.kernels.unpack_mask(_as_numbers(out), self.bits, off, on)
        return out


class Window(NamedTuple):
    """The geometry of a max pooling, with one number in each field for each pooled dimension."""

    input_size: tuple[int, ...]
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


class Positions:
    """Max pooling's int64 indices, without loss, as each one's position in its window.

    Args:
        indices: Contiguous or channels-last.
        window: The pooling that gave them. Its kernel covers at most 256 values.
    """

    def __init__(self, indices: Tensor, window: Window) -> None:
        output_size = indices.shape[-len(window.input_size) :]
        self.corners, self.offsets, codes_of = _tables(window, output_size, indices.device)
        # Channels-last puts all channels of one position side by side.
        inner = 1 if indices.is_contiguous() else indices.shape[1]
        self.kernels = _kernels(indices)
        shape = indices.numel() // (len(self.corners) * inner), len(self.corners), inner
        self.codes = indices.new_empty(shape, dtype=torch.uint8)
        self.nbytes = self.codes.nbytes
        as_stored = indices.as_strided(shape, self.codes.stride())
        self.kernels.pack_positions(as_stored, self.codes, self.corners, codes_of)

    def unpack(self) -> Tensor:
        out = torch.empty_like(self.codes, dtype=torch.int64)
        self.kernels.unpack_positions(out, self.codes, self.corners, self.offsets)
        return out.view(-1)


@functools.lru_cache(maxsize=32)
def _tables(
    window: Window, output_size: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each window's first index, each code's offset from that, and each offset's code."""
    corners = offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for count, size, kernel, stride, padding, dilation in zip(output_size, *window, strict=True):
        starts = torch.arange(count, device="cpu") * stride - padding
        corners = (corners[:, None] * size + starts).flatten()
        offsets = (
            offsets[:, None] * size + torch.arange(kernel, device="cpu") * dilation
        ).flatten()
    codes_of = offsets.new_zeros(int(offsets.max()) + 1)
    codes_of[offsets] = torch.arange(len(offsets), device="cpu")
    return corners.to(device), offsets.to(device), codes_of.to(device, torch.uint8)


def _kernels(x: Tensor) -> ModuleType:
    """Return the module of the backend that a norm would use on the device of `x`."""
    backend = dispatch.choose(x.new_empty(1, dtype=torch.float32), dispatch.choice.forced)
    return importlib.import_module(f"{__package__}.{_MODULES[backend.name]}")


def _as_numbers(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype is torch.bool else x
