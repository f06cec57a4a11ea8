"""The 8- or 4-bit codes that a norm saves in place of its input, specified in plain torch.

A code stands for d = x − μ′. First d is companded to t ≈ sign(d)·log₂(1 + |d|/knee): near the mean
the steps stay almost even, and a wild value coarsens them only by its logarithm. Then t is cut into
cells, numbered so that z rises with them.

Both of backward's masks are exact, since one wrong value can outweigh all the rounding:

- The activation's kink lies on a border. Each side of it has its own step, which reaches just to
  the channel's extreme on that side.
- A value that the filter kept has its cell's number for a code. A dropped one has the next number
  outward, so the cell that holds a bound has two codes.

A backend lays the codes out as it likes, since only it reads them. All share the codebook's form.
"""

import math

import torch
from torch import Tensor

from trimnorm.kernels import contract
from trimnorm.kernels.contract import FINEST_STEP, Coding


def compand(d: Tensor, knee: Tensor) -> Tensor:
    """The t of float32 d. A float's bits are a piecewise linear logarithm, 2²³ to an octave."""
    return ((d.abs() + knee).view(torch.int32) - knee.view(torch.int32)).float().copysign(d)


def new_codebook(
    extremes: Tensor,
    bounds: Tensor,
    knee: Tensor,
    affine: tuple[Tensor, Tensor, Tensor],
    coding: Coding,
) -> Tensor:
    """Work out the codebook's rows.

    Args:
        extremes: The least and the largest d of each channel, stacked.
        bounds: The filter's, as values of d, stacked.
        knee: The row KNEE.
        affine: The rows CENTRE, SCALE and SHIFT.
        coding: How to code.
    """
    _, scale, shift = affine
    cells = 2**coding.bits - 2 * coding.spare
    direction = torch.ones_like(scale).copysign(scale)
    least, largest = (extremes * direction).aminmax(dim=0)
    kinks = torch.stack([coding.kink - shift, coding.second_kink - shift]) / scale.abs()
    kinks = kinks.nan_to_num(math.inf).clamp(least, largest)  # NaN: z is on the kink everywhere
    bottom, pivot, second, top = compand(torch.stack([least, *kinks, largest]), knee)

    below, above, gap = pivot - bottom, top - pivot, second - pivot
    claim = (above + FINEST_STEP).sqrt() * coding.favour
    cells_above = (
        (cells * claim / (claim + (below + FINEST_STEP).sqrt())).floor().clamp(1, cells - 1)
    )
    # Each extreme falls in the middle of the last cell, and so comes back as it was.
    step_below = (below / (cells - cells_above - 0.5)).clamp(min=FINEST_STEP)
    step_above = (above / (cells_above - 0.5)).clamp(min=FINEST_STEP)
    holds_second = (step_above <= gap) & (gap < above)
    step_above = torch.where(holds_second, gap / (gap / step_above).floor(), step_above)

    split = coding.spare + cells - cells_above
    offsets = compand(bounds, knee) * direction - pivot
    kept = (split + offsets / torch.where(offsets > 0, step_above, step_below)).floor()
    kept = kept.clamp(coding.spare, coding.spare + cells - 1).aminmax(dim=0)
    turned = torch.stack([pivot, step_below, step_above]) * direction
    return torch.stack([knee, split, *turned, *kept, *affine])


def encode(d: Tensor, z: Tensor, beyond: Tensor, codebook: Tensor, coding: Coding) -> Tensor:
    """The codes, as floats. `beyond` is 1 above the filter's bounds, −1 below them, and else 0."""
    knee, split, pivot, step_below, step_above = codebook[: contract.FIRST_KEPT]
    is_above = z > coding.kink  # the activation's own comparison
    cells = (compand(d, knee) - pivot).abs_()
    cells /= torch.where(is_above, step_above.abs(), -step_below.abs())
    cells += torch.where(is_above, split, split - contract.JUST_BELOW)
    cells.nan_to_num_(0.0).clamp_(coding.spare, 2**coding.bits - 1 - coding.spare).floor_()
    return cells.addcmul_(beyond, step_above.sign())


def decode(codes: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """The d in the middle of each code's cell, and the filter's mask, as floats."""
    knee, split, pivot, step_below, step_above, first, last = codebook[: contract.CENTRE]
    cells = codes.float()
    beyond = (cells - cells.clamp(first, last)).sign_()
    cells.sub_(beyond).sub_(split - 0.5)
    t = torch.where(cells > 0, step_above, step_below).mul_(cells).add_(pivot)
    magnitude = t.abs().int().add_(knee.view(torch.int32)).view(torch.float32).sub_(knee)
    return magnitude.copysign_(t), beyond.eq_(0)
