"""One rounding function for every format.

It uses only exact arithmetic on powers of two and `torch.round`, never torch's float8 casts,
whose overflow differs between releases.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.formats.catalog import Format, get_format

_EXPONENT_FIELD = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}
_LARGEST_BLOCK_SCALE = 2.0**127  # the range of e8m0


def round_to(
    x: Tensor,
    format: str | Format,
    *,
    saturate: bool = False,
    block_size: int | None = None,
    dim: int = -1,
) -> Tensor:
    """Round `x` to the nearest value of `format`, ties to even; same dtype and device out.

    Overflow follows ml_dtypes: infinity if the format has one, else NaN if it has one, else the
    largest value. With `saturate`, it is always the largest value. With `block_size`, each run of
    that many values along `dim` shares a power-of-two scale and saturates, as in the MX formats.
    "int8" and "int4" hold the integers up to ±127 and ±7. The gradient passes straight through.
    """
    target = get_format(format)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        given = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise UserError(
            f"round_to needs a floating-point tensor, got {given}; "
            "convert it with torch.as_tensor(x).float()"
        )
    if block_size is not None and (not isinstance(block_size, int) or block_size < 1):
        raise UserError(
            f"block_size must be a positive whole number, got {block_size!r}; MX formats use 32"
        )
    if block_size is not None and dim not in range(-max(x.dim(), 1), max(x.dim(), 1)):
        raise UserError(f"dim must be a dimension of shape {tuple(x.shape)}, got {dim!r}")
    return _StraightThrough.apply(x, target, saturate, block_size, dim)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, target: Format, saturate: bool, block_size: int | None, dim: int
    ) -> Tensor:
        fits_float32 = (
            target.min_exponent >= -126
            and target.max_exponent <= 127
            and target.mantissa_bits <= 23
        )
        if block_size is not None:
            return _round_blocks(x.double(), target, block_size, dim).to(x.dtype)
        wide = x.float() if fits_float32 and x.dtype != torch.float64 else x.double()
        if saturate:
            wide = _saturated(wide, target, x.dtype)
        return _round(wide, target).to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None, None


def _binade(x: Tensor) -> Tensor:
    """The power of two at or below |x|; zero for subnormals."""
    integer, field = _EXPONENT_FIELD[x.dtype]
    return (x.view(integer) & field).view(x.dtype)


def _saturated(x: Tensor, target: Format, dtype: torch.dtype) -> Tensor:
    """Clamped to the format's largest value that survives the cast back to `dtype`."""
    limit = min(target.largest, torch.finfo(dtype).max)
    binade = math.ldexp(0.5, math.frexp(limit)[1])
    step = binade * max(2.0**-target.mantissa_bits, torch.finfo(dtype).eps)
    limit = limit // step * step
    return x.clamp(-limit if target.signed else 0, limit)


def _round(x: Tensor, target: Format) -> Tensor:
    if target.is_integer:
        return x.round().clamp_(-target.largest, target.largest).add_(0.0)  # −0 + 0 is +0
    binade = _binade(x).clamp(target.smallest_normal, 2.0**target.max_exponent)
    steps = 2.0**target.mantissa_bits
    rounded = (x / binade).mul_(steps).round_().div_(steps).mul_(binade)

    if target.specials == "none":
        rounded = rounded.clamp(-target.largest, target.largest)
        # ml_dtypes turns a NaN into the zero of the opposite sign.
        return torch.where(x.isnan(), -torch.zeros_like(x).copysign(x), rounded)
    overflowed = rounded.abs() > target.largest
    if not target.signed:
        return rounded.abs().masked_fill(overflowed | (x < 0), math.nan)
    if target.specials == "fnuz":
        # One NaN, which carries the sign bit, and no negative zero.
        rounded = rounded.masked_fill(rounded == 0, 0.0)
        return rounded.masked_fill(overflowed | x.isnan(), -math.nan)
    beyond = math.inf if target.specials == "ieee" else math.nan
    return rounded.masked_fill(overflowed, beyond).copysign(x)


def _round_blocks(x: Tensor, target: Format, block_size: int, dim: int) -> Tensor:
    """Scale each block so that its largest value lands in the format's top binade."""
    if x.numel() == 0:
        return x.clone()
    rows = torch.atleast_1d(x).movedim(dim, -1)
    length = rows.shape[-1]
    block_size = min(block_size, length)
    blocks = F.pad(rows, (0, -length % block_size)).unflatten(-1, (-1, block_size))
    peak = blocks.abs().amax(-1, keepdim=True)
    scale = _binade(peak) / 2.0**target.max_exponent
    scale = scale.clamp(1 / _LARGEST_BLOCK_SCALE, _LARGEST_BLOCK_SCALE)
    scale = scale.masked_fill(~peak.isfinite(), math.nan)
    rounded = _round(_saturated(blocks / scale, target, x.dtype), target) * scale
    return rounded.flatten(-2)[..., :length].movedim(-1, dim).reshape(x.shape)
