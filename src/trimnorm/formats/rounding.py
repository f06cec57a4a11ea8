"""One rounding function for every format.

It uses only exact arithmetic on powers of two and `torch.round`, never torch's float8 casts,
whose overflow differs between releases.
"""

import math
from collections.abc import Callable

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
    """Round each value to the nearest that a format holds, with ties to even.

    The gradient passes straight through, also where a value overflows.

    Args:
        x: A floating-point tensor.
        format: A name that `get_format` knows. "int8" and "int4" hold the integers up to ±127
            and ±7; they always saturate, and keep a NaN.
        saturate: Turn overflow and inf into the largest value. Otherwise overflow gives what it
            does in ml_dtypes: inf if the format has it, else NaN if it has that, else the largest
            value. The float6 and float4 formats turn a NaN into zero.
        block_size: Let this many neighbours share a scale, as in the MX formats, which use 32. It
            is the power of two, from 2⁻¹²⁷ to 2¹²⁷, that moves their largest |x| to the format's
            top exponent. They saturate, and an inf or NaN makes its whole block NaN. The last
            block may be shorter.
        dim: The dimension along which blocks run.

    Returns:
        The rounded values, in the dtype and on the device of `x`.

    Examples:
        >>> round_to(torch.tensor([0.3, 100.0, 500.0]), "float8_e4m3fn", saturate=True)
        tensor([  0.3125,  96.0000, 448.0000])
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

    def rounded(x: Tensor) -> Tensor:
        fits_float32 = (
            target.min_exponent >= -126
            and target.max_exponent <= 127
            and target.mantissa_bits <= 23
        )
        # Apple's GPUs have no float64.
        values = x.float() if fits_float32 and x.dtype != torch.float64 else x.double()
        if block_size is not None:
            values = map_blocks(lambda blocks: _round_mx(blocks, target), values, block_size, dim)
        else:
            values = _round(_saturated(values, target, x.dtype) if saturate else values, target)
        return values.to(x.dtype)

    return straight_through(rounded, x)


def straight_through(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`, with the gradient of the identity."""
    return _StraightThrough.apply(x, function) if x.requires_grad else function(x)


def map_blocks(function: Callable[[Tensor], Tensor], x: Tensor, size: int, dim: int) -> Tensor:
    """Cut `dim` into blocks, the last padded with zeros, and apply `function` to (..., size)."""
    if x.numel() == 0:
        return x.clone()
    rows = torch.atleast_1d(x).movedim(dim, -1)
    length = rows.shape[-1]
    size = min(size, length)
    if length % size:
        rows = F.pad(rows, (0, -length % size))
    mapped = function(rows.unflatten(-1, (-1, size)))
    return mapped.flatten(-2)[..., :length].movedim(-1, dim).reshape(x.shape)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        # Autograd forbids changing in place an output that is a view of something made in here.
        return function(x).detach()

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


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


def _round_mx(blocks: Tensor, target: Format) -> Tensor:
    """Scale each row so that its largest value lands in the format's top binade."""
    peak = blocks.abs().amax(-1, keepdim=True)
    # The scale's inverse, since the least scale is subnormal in float32 and a GPU may flush it.
    factor = torch.full_like(peak, 2.0**target.max_exponent) / _binade(peak)
    factor = factor.clamp(1 / _LARGEST_BLOCK_SCALE, _LARGEST_BLOCK_SCALE)
    factor = factor.masked_fill(~peak.isfinite(), math.nan)
    return _round(_saturated(blocks * factor, target, blocks.dtype), target) / factor
