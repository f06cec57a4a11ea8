"""The specification: the method in plain torch, in float64, on any device.

Every step is differentiable, so `formula` also serves double backward, torch.func and export.
"""

import math

import torch
from torch import Tensor

from trimnorm.kernels import channels, contract, groups, layout
from trimnorm.kernels.activations import ACTIVATIONS, activate
from trimnorm.kernels.base import Stepwise
from trimnorm.kernels.contract import Codes, Inputs, Saved, Settings


class Reference(Stepwise):
    name = "reference"
    activations = frozenset([None, *ACTIVATIONS])
    writes_codes = False  # it stays exact

    def stats_dtype(self, device: torch.device) -> torch.dtype:
        return stats_dtype(device)

    def moments(self, x: Tensor) -> Tensor:
        return _moments_of(x, torch.ones_like(x, dtype=torch.bool))

    def kept_moments(self, x: Tensor, bounds: Tensor) -> Tensor:
        return _moments_of(x, _within(x, bounds[0], bounds[1]))

    def apply(
        self, inputs: Inputs, stats: Tensor, settings: Settings, codes: Codes | None = None
    ) -> Tensor:
        x, weight, bias, residual = inputs
        z = _affine(_normalised(x, stats, settings), weight, bias, settings)
        return activate(z, residual, settings.activation).to(x.dtype)

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        x_hat = _normalised(saved.x, saved.stats, settings)
        g = _below_activation(grad, x_hat, saved, settings)
        sums = torch.stack([_sum(g), _sum(g * x_hat)])
        return sums, None if saved.extra is None else _like(saved.x, g)

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        x, floor = saved.x, settings.variance_floor
        stats = [_spread(row, x) for row in saved.stats]
        sum_g, sum_g_x_hat = _spread(sums[0], x), _spread(sums[1], x)
        x_hat = _normalised(x, saved.stats, settings)
        g = _below_activation(grad, x_hat, saved, settings)
        std = torch.sqrt(stats[contract.VAR] + settings.eps)
        share = (
            _within(x, saved.stats[contract.LOW], saved.stats[contract.HIGH]) / stats[contract.KEPT]
        )
        through_var = torch.where(
            stats[contract.VAR] <= floor * stats[contract.ALL_VAR],
            floor * (x - stats[contract.ALL_MEAN]) / (stats[contract.COUNT] * std),
            share * x_hat,
        )
        grad_x = settings.target_std / std * (g - share * sum_g - through_var * sum_g_x_hat)
        return _like(x, grad_x if saved.weight is None else grad_x * _spread(saved.weight, x))


REFERENCE = Reference()


def formula(
    inputs: Inputs, settings: Settings, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and `stats`, under plain autograd. `bounds` repeats an earlier call's mask."""
    kept = everything = REFERENCE.moments(inputs.x)
    if bounds is None:
        bounds = channels.bounds(everything, settings)
    if settings.threshold != math.inf:
        kept = REFERENCE.kept_moments(inputs.x, bounds)
    stats = channels.settle(everything, kept, bounds, settings)
    return REFERENCE.apply(inputs, stats, settings), stats


def group_formula(
    inputs: Inputs, settings: Settings, num_groups: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return a group norm's output and `stats`, under plain autograd. `bounds` is (2, sets)."""
    x, weight, bias, residual = inputs
    # From γ on in float32, if that is enough: ONNX's runtimes lack most activations in float64.
    sets = groups.as_sets(x.to(torch.promote_types(x.dtype, torch.float32)), num_groups)
    z, table = formula(Inputs(sets), settings._replace(activation=None), bounds)
    z = z.reshape(x.shape)
    if weight is not None:
        z = z * _spread(weight, x)
    if bias is not None:
        z = z + _spread(bias, x)
    y = _like(x, activate(z, residual, settings.activation))
    return y, groups.by_sample(table, x, num_groups)


def stats_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Metal has no float64


def _moments_of(x: Tensor, kept: Tensor) -> Tensor:
    x = x.to(stats_dtype(x.device))
    count = _sum(kept.to(x.dtype))
    mean = _sum(torch.where(kept, x, 0.0)) / count.clamp(min=1)
    var = _sum(torch.where(kept, x - _spread(mean, x), 0.0) ** 2) / count.clamp(min=1)
    return torch.stack([count, mean, var])


def _within(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (x >= _spread(low, x)) & (x <= _spread(high, x))


def _normalised(x: Tensor, stats: Tensor, settings: Settings) -> Tensor:
    return (x - _spread(stats[contract.MEAN], x)) / _spread(
        torch.sqrt(stats[contract.VAR] + settings.eps), x
    )


def _affine(
    x_hat: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> Tensor:
    z = settings.target_std * x_hat + settings.target_mean
    if weight is not None:
        z = z * _spread(weight, z)
    return z if bias is None else z + _spread(bias, z)


def _below_activation(grad: Tensor, x_hat: Tensor, saved: Saved, settings: Settings) -> Tensor:
    grad = grad.to(x_hat.dtype)
    if settings.activation is None:
        return grad
    row = ACTIVATIONS[settings.activation]
    if saved.extra is not None and row.from_output:
        return row.backward(grad, saved.extra)
    z = _affine(x_hat, saved.weight, saved.bias, settings)
    return row.backward(grad, z if saved.extra is None else z + saved.extra)


def _sum(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.dim())])


def _spread(per_channel: Tensor, x: Tensor) -> Tensor:
    return per_channel.reshape([-1] + [1] * (x.dim() - 2))


def _like(x: Tensor, values: Tensor) -> Tensor:
    return layout.laid_out_like(x, values.to(x.dtype))
