"""Packing in plain torch, for any device. It is also the specification of the kernels.

Each function fills tensors that the caller made, a chunk at a time to keep temporaries small.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.kernels.packing.grid import BLOCK, SLACK, SMALLEST_STEP

_CHUNK = 1 << 20  # values


def pack_codes(x: Tensor, codes: Tensor, ranges: Tensor, bits: int, axis: int) -> None:
    """Write the codes of the matrix `x`, and the range of each block along `axis`."""
    for values, packed, extremes in _chunks(x, codes, ranges, axis):
        blocks = _in_blocks(values.float(), axis, math.nan)
        least = blocks.nan_to_num(math.inf, math.inf, math.inf).amin(axis + 1)
        largest = blocks.nan_to_num(-math.inf, -math.inf, -math.inf).amax(axis + 1)
        extremes.copy_(torch.stack([least, largest]))
        origin, _, inverse, first = _grid(
            least.unsqueeze(axis + 1), largest.unsqueeze(axis + 1), bits
        )
        unused = 2**bits - 1
        found = (blocks - origin).mul_(inverse).ceil_().sub_(first)
        found = found.nan_to_num_(unused, unused, unused).to(torch.uint8)
        found = found.flatten(axis, axis + 1).narrow(axis, 0, values.shape[axis])
        if bits == 4:
            found = F.pad(found, (0, found.shape[1] % 2))
            found = found[:, ::2] | found[:, 1::2] << 4
        packed.copy_(found)


def unpack_codes(out: Tensor, codes: Tensor, ranges: Tensor, bits: int, axis: int) -> None:
    """Write the values that `pack_codes` coded into the matrix `out`."""
    for values, packed, extremes in _chunks(out, codes, ranges, axis):
        if bits == 4:
            packed = torch.stack([packed & 15, packed >> 4], 2).flatten(1)[:, : values.shape[1]]
        blocks = _in_blocks(packed, axis, 0)
        least, largest = extremes.unsqueeze(axis + 2)
        origin, step, _, first = _grid(least, largest, bits)
        found = (blocks + (first - 0.5)).mul_(step).add_(origin).clamp_(least, largest)
        found.masked_fill_(blocks == 2**bits - 1, math.nan)
        values.copy_(found.flatten(axis, axis + 1).narrow(axis, 0, values.shape[axis]))


def pack_mask(x: Tensor, bits: Tensor, low: float, high: float) -> None:
    """Set a bit for each value of flat `x` unless it is ≤ low or ≥ high, lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
    for values, packed in zip(x.split(_CHUNK), bits.split(_CHUNK // 8), strict=True):
        values = values.float()
        is_set = ~((values <= low) | (values >= high))
        is_set = F.pad(is_set.to(torch.uint8), (0, 8 * len(packed) - len(values)))
        torch.sum(is_set.view(-1, 8) << shifts, 1, dtype=torch.uint8, out=packed)


def unpack_mask(out: Tensor, bits: Tensor, off: float, on: float) -> None:
    """Write `on` into flat `out` for each bit that is set, and `off` for the others."""
    shifts = torch.arange(8, dtype=torch.uint8, device=out.device)
    for values, packed in zip(out.split(_CHUNK), bits.split(_CHUNK // 8), strict=True):
        is_set = (packed[:, None] >> shifts & 1).flatten()[: len(values)].bool()
        values.fill_(off).masked_fill_(is_set, on)


def pack_positions(indices: Tensor, codes: Tensor, corners: Tensor, codes_of: Tensor) -> None:
    """Code (outer, windows, inner) indices by their offsets from the windows' corners."""
    rows = max(1, _CHUNK // indices[0].numel())
    for part, packed in zip(indices.split(rows), codes.split(rows), strict=True):
        packed.copy_(codes_of[(part - corners[:, None]).clamp_(0, len(codes_of) - 1)])


def unpack_positions(out: Tensor, codes: Tensor, corners: Tensor, offsets: Tensor) -> None:
    """Write the indices that `pack_positions` coded into `out`."""
    rows = max(1, _CHUNK // out[0].numel())
    for part, packed in zip(out.split(rows), codes.split(rows), strict=True):
        # Never negative, whatever index a backend gave to a window that holds only -inf.
        torch.add(offsets[packed.int()], corners[:, None], out=part).clamp_(min=0)


def _chunks(
    x: Tensor, codes: Tensor, ranges: Tensor, axis: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Cut all three into runs of whole rows that hold whole blocks."""
    height = 1 if axis else BLOCK
    blocks = max(1, _CHUNK // (height * x.shape[1]))
    rows = blocks * height
    return zip(x.split(rows), codes.split(rows), ranges.split(blocks, 1), strict=True)


def _in_blocks(matrix: Tensor, axis: int, fill: float) -> Tensor:
    """Split `axis` into (blocks, values of a block), and fill up the last block."""
    length = min(matrix.shape[axis], BLOCK)
    if missing := -matrix.shape[axis] % length:
        matrix = F.pad(matrix, (0, missing) if axis else (0, 0, 0, missing), value=fill)
    return matrix.unflatten(axis, (-1, length))


def _grid(least: Tensor, largest: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return origin, step, 1 / step and first, as `grid.py` defines them."""
    origin = least.clamp(min=0).minimum(largest)
    # Halves, since the whole range may overflow.
    step = ((largest * 0.5 - least * 0.5) * (2 / (2**bits - 2 - SLACK))).clamp_(min=SMALLEST_STEP)
    inverse = step.reciprocal()
    return origin, step, inverse, ((least - origin) * inverse).ceil_()
