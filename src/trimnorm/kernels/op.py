"""The backends as registered operators, for torch.compile and tensor subclasses.

The operators mutate nothing, as torch requires of one with a gradient; their caller updates the
running statistics in plain torch, which the compiler fuses. The backend is chosen at run time from
x and `forced`, so backward comes to the same choice as forward.
"""

from typing import Any

import torch
from torch import Tensor

from trimnorm._torch import process_group_named
from trimnorm.kernels import autograd, dispatch, layout, reference
from trimnorm.kernels.contract import STAT_ROWS, Gradients, Saved, Settings

# Inductor moves convolutions to channels-last. Unless told that any layout will do, it copies back
# and forth around every norm.
_TAGS = [torch.Tag.flexible_layout]


@torch.library.custom_op("trimnorm::filtered_norm", mutates_args=(), tags=_TAGS)
def filtered_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    threshold: float,
    eps: float,
    target_mean: float,
    target_std: float,
    variance_floor: float,
    activation: str | None,
    forced: str | None,
    group_name: str | None,
) -> tuple[Tensor, Tensor]:
    settings = Settings(threshold, eps, target_mean, target_std, variance_floor, activation)
    call = autograd.Call(
        dispatch.choose(x, forced), settings, None, None, process_group_named(group_name)
    )
    x = layout.dense(x)
    if residual is not None:
        residual = layout.laid_out_like(x, residual)
    return layout.laid_out_like(x, call.forward(x, weight, bias, residual)), call.stats


@torch.library.custom_op("trimnorm::filtered_norm_backward", mutates_args=(), tags=_TAGS)
def filtered_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    extra: Tensor | None,
    threshold: float,
    eps: float,
    target_mean: float,
    target_std: float,
    variance_floor: float,
    activation: str | None,
    forced: str | None,
    group_name: str | None,
) -> list[Tensor]:
    """The gradients of x, and of those among weight, bias and extra that are there."""
    settings = Settings(threshold, eps, target_mean, target_std, variance_floor, activation)
    saved = Saved(x, weight, bias, stats, extra)
    backend = dispatch.choose(x, forced)
    found = autograd.run_backward(backend, grad, saved, settings, process_group_named(group_name))
    return [gradient for gradient in found if gradient is not None]


@filtered_norm.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    stats = x.new_empty((STAT_ROWS, x.shape[1]), dtype=reference.stats_dtype(x.device))
    return _empty_dense(x), stats


@filtered_norm_backward.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    extra: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    parameters = [p.new_empty(p.shape) for p in (weight, bias) if p is not None]
    return [_empty_dense(x), *parameters, *([] if extra is None else [_empty_dense(x)])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, residual, *constants, ctx.forced, ctx.group_name = inputs
    y, stats = output
    ctx.settings = Settings(*constants)
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(x, weight, bias, stats, autograd.extra_for(y, residual, ctx.settings))


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = Saved(*ctx.saved_tensors)
    if torch.is_grad_enabled():
        synchronised = ctx.group_name is not None
        found = autograd.differentiable_backward(grad, saved, ctx.settings, synchronised)
    else:
        grad_x, *rest = filtered_norm_backward(
            grad, *saved, *ctx.settings, ctx.forced, ctx.group_name
        )
        optional = saved.weight, saved.bias, saved.extra
        found = Gradients(grad_x, *(None if t is None else rest.pop(0) for t in optional))
    constants = [None] * (len(Settings._fields) + 2)
    return *autograd.with_residual(found, grad, ctx.needs_input_grad[3]), *constants


filtered_norm.register_autograd(_backward, setup_context=_save)


def _empty_dense(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=layout.memory_format(x))
