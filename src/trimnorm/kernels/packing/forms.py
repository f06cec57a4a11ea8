"""What a tensor is packed into: codes for its values, a mask of bits, or pooling positions.

Each form takes a dense tensor, that is, one without gaps or overlaps in any order of dimensions.
It unpacks to a flat tensor in the order of that memory, on the backend that packed it.
"""

import functools
import importlib
import math
import warnings
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from trimnorm.kernels import dispatch
from trimnorm.kernels.packing.grid import BLOCK

_MODULES = {"numba": "cpu", "triton": "gpu", "torch": "portable", "reference": "portable"}
_SHORTEST_LINE = 32  # values; kernels waste lanes on shorter lines
_OVERREAD = 16  # bytes; Numba's kernels load whole vectors of codes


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
        row_bytes = math.ceil(width * bits / 8)
        padded = x.new_empty(rows * row_bytes + _OVERREAD, dtype=torch.uint8)
        self.codes = padded[:-_OVERREAD].view(rows, row_bytes)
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
        x: The tensor to pack. A bool one takes the default bounds, and unpacks to itself.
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
    forced = dispatch.choice.forced
    name = dispatch.choose(x.new_empty(1, dtype=torch.float32), forced).name
    if name == "triton" and not forced and not triton_agrees(x.device):
        name = "torch"
    return importlib.import_module(f"{__package__}.{_MODULES[name]}")


@functools.cache
def triton_agrees(device: torch.device) -> bool:
    """Check once that Triton's kernels give what plain torch gives, and warn if they do not."""
    x = torch.arange(3 * 48 * 100, device=device, dtype=torch.float32).sin().view(3, 48, 10, 10)
    indices = torch.max_pool1d_with_indices(x.flatten(2), 2)[1]

    def unpacked(backend: str) -> Tensor:
        with dispatch.backend(backend):
            # Scaled so that a step is about 0.5: at a border, the two may round differently.
            found = [
                Codes(x, bits, dim).unpack() * 2**bits / 4 for bits in (8, 4) for dim in (1, 3)
            ]
            found.append(Mask(x).unpack())
            found.append(Positions(indices, Window((100,), (2,), (2,), (0,), (1,))).unpack())
        return torch.cat(found)

    try:
        if (unpacked("triton") - unpacked("torch")).abs().max() < 0.75:
            return True
        fault = "their results are wrong"
    except Exception as error:  # a compiler may raise anything
        fault = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"trimnorm cannot use Triton's packing kernels on {device} ({fault}). The slower torch "
        f"backend takes their place; {dispatch.VARIABLE}=torch chooses that without this warning",
        stacklevel=2,
    )
    return False


def _as_numbers(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype is torch.bool else x
