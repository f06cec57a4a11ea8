"""The method in plain torch ops, for any device: float32 arithmetic, and no wait for the host.

x is taken piece by piece, which bounds the temporaries and on the CPU keeps them in cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trimnorm.kernels import channels, contract, layout, two_part
from trimnorm.kernels.activations import ACTIVATIONS, activate
from trimnorm.kernels.base import Stepwise
from trimnorm.kernels.codes import decode, encode, new_codebook
from trimnorm.kernels.contract import Codes, Inputs, Saved, Settings

CPU_PIECE = 2**18  # values for each thread
CPU_ROWS = 4096  # it adds them up one after another in float32, and more would drift
DEVICE_PIECE, DEVICE_PIECES = 2**22, 8  # every op is a launch there, so pieces are few and large
_BY_CHANNEL = (0, 2)


class Affine(NamedTuple):
    """With d = x − centre: x̂ = (d − rest)·inv_std, and γ·(s·x̂ + m) + β = d·gain + offset."""

    centre: Tensor
    rest: Tensor
    inv_std: Tensor
    gain: Tensor
    offset: Tensor


class Portable(Stepwise):
    """The backend in plain torch. With `narrow`, its tables are `two_part`'s, all float32.

    Otherwise they are the contract's, so that it can stand in for a kernel on one rank among
    several, or in a graph that is already compiled.
    """

    name = "torch"
    activations = frozenset([None, *ACTIVATIONS])

    def __init__(self, narrow: bool) -> None:
        self.narrow = narrow
        self.arithmetic = two_part if narrow else channels

    def stats_dtype(self, device: torch.device) -> torch.dtype:
        return torch.float32 if self.narrow else torch.float64

    def moments(self, x: Tensor) -> Tensor:
        return self._measure(x, None)

    def kept_moments(self, x: Tensor, bounds: Tensor) -> Tensor:
        return self._measure(x, _comparable(bounds, x))

    def code_bytes(self, x: Tensor, bits: int, columns: int) -> int:
        """Codes lie in x's order. At 4 bits the second half of them takes the high nibbles."""
        return (x.numel() * bits + 7) // 8

    def rebuild(self, codes: Codes, out: Tensor, activation: str | None) -> None:
        codebook = codes.codebook[..., None]
        for piece, coded in _pieces(out, _one_to_a_byte(codes, out)):
            d, _ = decode(coded, codebook)
            z = _line(d, codebook[contract.SCALE], codebook[contract.SHIFT], d)
            piece.copy_(activate(z, None, activation))

    def apply(
        self, inputs: Inputs, stats: Tensor, settings: Settings, codes: Codes | None = None
    ) -> Tensor:
        x, weight, bias, residual = inputs
        y, affine = torch.empty_like(x), _affine(x, weight, bias, stats, settings)
        if codes is not None:
            _write_codes(codes, x, stats, affine, settings)
        for values, out, added in _pieces(x, y, residual):
            d = values.to(affine.centre.dtype) - affine.centre
            if added is None and settings.activation is None:
                _line(d, affine.gain, affine.offset, out)
            else:
                z = _line(d, affine.gain, affine.offset, d)
                out.copy_(activate(z, added, settings.activation))
        return y

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, extra, stats, codes = saved
        affine = _affine(x, weight, bias, stats, settings)
        if codes is not None:  # they give d
            affine = affine._replace(centre=torch.zeros_like(affine.centre))
        grad_residual = None if extra is None else torch.empty_like(x)
        centre = affine.centre[:, 0]
        parts, one = [torch.zeros_like(centre)] * 2, torch.ones_like(centre)
        for values, _, above, added, out in _saved_pieces(saved, grad, extra, grad_residual):
            g = _below_activation(above, values, added, affine, settings)
            parts += _sum_and_dot(g, values, one, centre)
            if out is not None:
                out.copy_(g)
        sum_g, sum_g_d = torch.stack(parts).unflatten(0, (-1, 2)).sum(0, dtype=stats.dtype)
        sum_g_x_hat = (sum_g_d - affine.rest[:, 0] * sum_g) * affine.inv_std[:, 0]
        return torch.stack([sum_g, sum_g_x_hat]), grad_residual

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        """gain·[g − f·(d·slope + level)], less a second line for all where the floor binds."""
        x, weight, bias, _, stats, codes = saved
        floor, affine = settings.variance_floor, _affine(x, weight, bias, stats, settings)
        bounds = _comparable(stats[contract.LOW : contract.HIGH + 1], x)
        sum_g, sum_g_x_hat = sums[..., None].to(bounds.dtype)
        count, kept = stats[contract.COUNT : contract.KEPT + 1 : 3, :, None].to(bounds.dtype)
        slope = sum_g_x_hat * affine.inv_std / kept
        if floor:
            binds = _spread(stats, settings)[1][:, None]
            floor_slope = torch.where(binds, slope * floor * kept / count, 0.0)
            mean, rest = _mean(stats, contract.ALL_MEAN, x)
            floor_level = floor_slope * (affine.centre - mean - rest)
            slope = torch.where(binds, 0.0, slope)
        level = sum_g / kept - slope * affine.rest
        if codes is not None:  # they give d
            affine = affine._replace(centre=torch.zeros_like(affine.centre))

        grad_x = torch.empty_like(x)
        for values, known, above, out in _saved_pieces(saved, grad, grad_x):
            d, mask = values - affine.centre, _mask(values, bounds) if known is None else known
            g = _below_activation(above, values, None, affine, settings)
            if floor:
                g = g - (d * floor_slope).add_(floor_level)
            line = _line(d.mul_(mask), slope, level, d)  # masked first, so that it stays finite
            torch.mul(torch.addcmul(g, line, mask, value=-1, out=line), affine.gain, out=out)
        return grad_x

    def _measure(self, x: Tensor, bounds: Tensor | None) -> Tensor:
        rows = [row for (values,) in _pieces(x) for row in _sums(values.to(_working(x)), bounds)]
        if not rows:
            rows = [x.new_zeros(x.shape[1], dtype=_working(x))] * 4 + [x.new_ones(x.shape[1])]
        count, centre, first, second, unit = torch.stack(rows).unflatten(0, (-1, 5)).unbind(1)
        drift, mean_square = first / count.clamp(min=1), second / count.clamp(min=1)
        std = (mean_square - drift.square()).clamp(min=0).sqrt()
        parts = two_part.moments_of(count, centre, drift / unit, std / unit)
        whole = parts[0] if len(parts) == 1 else two_part.join(parts)
        if self.narrow:
            return whole
        count, mean, rest, std = whole.double()
        return torch.stack([count, mean + rest, std.square()])


NARROW, WIDE = Portable(narrow=True), Portable(narrow=False)


def _write_codes(
    codes: Codes, x: Tensor, stats: Tensor, affine: Affine, settings: Settings
) -> None:
    dims, data = [0, *range(2, x.dim())], codes.data
    centre, line = affine.centre, (affine.centre, affine.gain, affine.offset)
    extremes = torch.stack([x.amin(dims), x.amax(dims)])[..., None].float() - centre
    bounds = _comparable(stats[contract.LOW : contract.HIGH + 1], x)
    binds = _spread(stats, settings)[1][:, None]
    knee = torch.where(binds, contract.FLOORED_KNEE_DEVIATIONS, contract.KNEE_DEVIATIONS)
    codebook = new_codebook(
        extremes, bounds - centre, knee.float() / affine.inv_std, line, codes.coding
    )
    codes.codebook.copy_(codebook[..., 0])
    whole_bytes = data if codes.coding.bits == 8 else data.new_zeros(2 * len(data))
    for values, out in _pieces(x, whole_bytes.as_strided(x.shape, x.stride())):
        values = values.float()
        d, beyond = values - centre, (values - values.clamp(*bounds)).sign_()
        z = _line(d.clone(), affine.gain, affine.offset, torch.empty_like(d))
        out.copy_(encode(d, z, beyond, codebook, codes.coding))
    if whole_bytes is not data:
        torch.add(*whole_bytes.chunk(2), alpha=16, out=data)


def _one_to_a_byte(codes: Codes, like: Tensor) -> Tensor:
    data = codes.data if codes.coding.bits == 8 else torch.cat([codes.data & 15, codes.data >> 4])
    return data.as_strided(like.shape, like.stride())


def _saved_pieces(saved: Saved, *others: Tensor | None) -> Iterator[list]:
    """As `_pieces`, but each starts with x, widened, and None; or from codes, d and its mask."""
    x, codes = saved.x, saved.codes
    for values, *rest in _pieces(x if codes is None else _one_to_a_byte(codes, x), *others):
        if codes is None:
            yield [values.to(_working(x)), None, *rest]
        else:
            yield [*decode(values, codes.codebook[..., None]), *rest]


def _sums(values: Tensor, bounds: Tensor | None) -> tuple[Tensor, ...]:
    """Count, centre, Σ d, Σ d² and unit, where d = (x − centre)·unit for the values that count."""
    one = values.new_ones(values.shape[1])
    if bounds is None:
        count, centre = one * (values.numel() // len(one)), values.mean(_BY_CHANNEL)
        d = values - centre[:, None]
    else:
        d = _mask(values, bounds)
        count, total = _sum_and_dot(d, values, one)
        centre = total / count.clamp(min=1)
        d.mul_(values - centre[:, None])
    # A value whose square would overflow drags the centre far out, unless one of the other sign
    # cancels it. Either way no d that matters is small.
    unit = one.masked_fill((centre.abs() > 2.0**32) | (d.amax(_BY_CHANNEL) > 2.0**40), 2.0**-68)
    d.mul_(unit[:, None])
    return count, centre, *_sum_and_dot(d, d, one), unit


def _sum_and_dot(
    a: Tensor, b: Tensor, one: Tensor, centre: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Σ a and Σ a·(b − centre) for each channel. The stock layer's backward does it in one pass."""
    centre = torch.zeros_like(one) if centre is None else centre
    _, dot, total = torch.ops.aten.native_batch_norm_backward.default(
        a, b, one, None, None, centre, one, True, 0.0, [False, True, True]
    )
    return total, dot


def _mask(values: Tensor, bounds: Tensor) -> Tensor:
    """1 within the bounds and else 0, as floats: the CPU is slow to make and use bool tensors."""
    if _takes_two_columns(values):
        return values.clamp(*bounds).eq_(values)
    return values.clamp(min=bounds[0]).clamp_(max=bounds[1]).eq_(values)


def _line(d: Tensor, slope: Tensor, level: Tensor, out: Tensor) -> Tensor:
    """d·slope + level. It may overwrite d."""
    if _takes_two_columns(d):
        return torch.addcmul(level, d, slope, out=out)
    return torch.add(d.mul_(slope), level, out=out)


def _takes_two_columns(piece: Tensor) -> bool:
    """The CPU does not vectorise an op in which two operands stay the same along a plane."""
    return piece.shape[2] == 1 or not piece.is_cpu


def _below_activation(
    grad: Tensor, values: Tensor, extra: Tensor | None, affine: Affine, settings: Settings
) -> Tensor:
    grad = grad.to(values.dtype)
    if settings.activation is None:
        return grad
    row = ACTIVATIONS[settings.activation]
    if extra is not None and row.from_output:
        return row.backward(grad, extra.to(values.dtype))
    d = values - affine.centre
    z = _line(d, affine.gain, affine.offset, d)
    return row.backward(grad, z if extra is None else z.add_(extra))


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, settings: Settings
) -> Affine:
    """Work out the per-channel numbers of the output, each as a (C, 1) column."""
    centre, rest = _mean(stats, contract.MEAN, x)
    inv_std = _spread(stats, settings)[0][:, None].reciprocal().to(centre.dtype)
    gain = inv_std * settings.target_std
    offset = settings.target_mean - rest * gain
    if weight is not None:
        gamma = weight[:, None].to(centre.dtype)
        gain, offset = gain * gamma, offset * gamma
    if bias is not None:
        offset = offset + bias[:, None].to(centre.dtype)
    return Affine(centre, rest, inv_std, gain, offset)


def _spread(stats: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """√(v′ + eps), and where the floor binds, from either kind of table."""
    floor = settings.variance_floor
    if len(stats) == two_part.STAT_ROWS:
        std, least = stats[two_part.STD], floor**0.5 * stats[two_part.ALL_STD]
        return two_part.padded(torch.maximum(std, least), settings), std <= least
    var = stats[contract.VAR]
    return (var + settings.eps).sqrt(), var <= floor * stats[contract.ALL_VAR]


def _mean(stats: Tensor, row: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mean as the nearest number of x's working type, and the remainder."""
    mean = stats[row, :, None]
    if len(stats) == two_part.STAT_ROWS:
        return mean, stats[two_part.RESTS[row], :, None]
    nearest = mean.to(_working(x))
    return nearest, (mean - nearest).to(nearest.dtype)


def _comparable(bounds: Tensor, x: Tensor) -> Tensor:
    nearest = bounds.to(_working(x))
    return (bounds if nearest is bounds else two_part.inward(nearest, nearest - bounds))[..., None]


def _working(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _pieces(x: Tensor, *others: Tensor | None) -> Iterator[list]:
    """The same piece of x and of each of the others, as (rows, C, values)."""
    if not x.numel():
        return
    shape = rows, width, plane = layout.extent(x)
    most = max(DEVICE_PIECE, x.numel() // DEVICE_PIECES)
    each = max(1, (CPU_PIECE * torch.get_num_threads() if x.is_cpu else most) // width)
    last = 1 if x.is_contiguous() else -1
    views = [None if t is None else t.movedim(1, last).view(shape) for t in (x, *others)]
    step = max(1, min(each // plane, CPU_ROWS if x.is_cpu else rows))
    for row in range(0, rows, step):
        for start in range(0, plane, each):
            yield [t if t is None else t[row : row + step, :, start : start + each] for t in views]
