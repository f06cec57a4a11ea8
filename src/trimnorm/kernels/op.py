"""The backends as registered operators, for torch.compile and tensor subclasses.

The operators mutate nothing, as torch requires of one with a gradient; their caller updates the
running statistics in plain torch, which the compiler fuses. The backend is chosen at run time from
x and `forced`, so backward comes to the same choice as forward. A schema has no records, so
`Settings` crosses as its `numbers` and its `activation`.
"""

from typing import Any

import torch
from torch import Tensor

from trimnorm._torch import process_group_named
from trimnorm.kernels import autograd, dispatch, layout, reference, two_part
from trimnorm.kernels.contract import STAT_ROWS, Gradients, Inputs, Saved, Settings

# Inductor moves convolutions to channels-last. Unless told that any layout will do, it copies back
# and forth around every norm.
_TAGS = [torch.Tag.flexible_layout]


@torch.library.custom_op("trimnorm::filtered_norm", mutates_args=(), tags=_TAGS)
def filtered_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    numbers: list[float],
    activation: str | None,
    forced: str | None,
    group_name: str | None,
    num_groups: int,
) -> tuple[Tensor, Tensor]:
    call = _call(x, numbers, activation, forced, group_name, num_groups)
    inputs = layout.all_dense(Inputs(x, weight, bias, residual))
    return layout.laid_out_like(inputs.x, call.forward(inputs)), call.stats


@torch.library.custom_op("trimnorm::filtered_norm_backward", mutates_args=(), tags=_TAGS)
def filtered_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    extra: Tensor | None,
    stats: Tensor,
    numbers: list[float],
    activation: str | None,
    forced: str | None,
    group_name: str | None,
    num_groups: int,
) -> list[Tensor]:
    """The gradients of x, and of those among weight, bias and extra that are there."""
    call = _call(x, numbers, activation, forced, group_name, num_groups)
    found = call.backward(grad, Saved(x, weight, bias, extra, stats))
    return [gradient for gradient in found if gradient is not None]


@filtered_norm.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, forced, _, num_groups = rest
    rows, dtype = STAT_ROWS, reference.stats_dtype(x.device)
    if dispatch.avoids_float64(x, forced):
        rows, dtype = two_part.STAT_ROWS, torch.float32
    shape = (x.shape[0], rows, num_groups) if num_groups else (rows, x.shape[1])
    return _empty_dense(x), x.new_empty(shape, dtype=dtype)


@filtered_norm_backward.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    extra: Tensor | None,
    *_: object,
) -> list[Tensor]:
    parameters = [p.new_empty(p.shape) for p in (weight, bias) if p is not None]
    return [_empty_dense(x), *parameters, *([] if extra is None else [_empty_dense(x)])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, residual, *ctx.constants = inputs
    numbers, activation, _, ctx.group_name, _ = ctx.constants
    y, stats = output
    ctx.settings = Settings._make((*numbers, activation))
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(x, weight, bias, autograd.extra_for(y, residual, ctx.settings), stats)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = Saved(*ctx.saved_tensors)
    if torch.is_grad_enabled():
        synchronised = ctx.group_name is not None
        found = autograd.differentiable_backward(grad, saved, ctx.settings, synchronised)
    else:
        grad_x, *rest = filtered_norm_backward(grad, *saved[:5], *ctx.constants)
        optional = saved.weight, saved.bias, saved.extra
        found = Gradients(grad_x, *(None if t is None else rest.pop(0) for t in optional))
    constants = [None] * len(ctx.constants)
    return *autograd.with_residual(found, grad, ctx.needs_input_grad[3]), *constants


filtered_norm.register_autograd(_backward, setup_context=_save)


def _call(
    x: Tensor,
    numbers: list[float],
    activation: str | None,
    forced: str | None,
    group: str | None,
    num_groups: int,
) -> autograd.Call:
    backend, settings = dispatch.choose(x, forced), Settings._make((*numbers, activation))
    return autograd.Call(backend, settings, None, None, process_group_named(group), num_groups)


def _empty_dense(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=layout.memory_format(x))
