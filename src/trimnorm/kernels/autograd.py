"""Eager autograd over the backends."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trimnorm._torch import has_storage
from trimnorm.errors import UserError
from trimnorm.kernels import layout, reference
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import HIGH, LOW, Gradients, Running, Saved, Settings


class Call:
    """What a call needs beside the tensors that get gradients. Forward leaves `stats` here."""

    __slots__ = ("backend", "group", "running", "settings", "stats", "tally")
    stats: Tensor

    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        self.backend = backend
        self.settings = settings
        self.running = running
        self.tally = tally
        self.group = group

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        arguments = x, weight, bias, residual, self.settings, self.running, self.tally
        if self.group is None:
            y, self.stats = self.backend.forward(*arguments)
        else:
            y, self.stats = self.backend.forward_in_steps(*arguments, self.group)
        return y


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> Tensor:
        y = call.forward(x, weight, bias, residual)
        ctx.how = call.backend, call.settings, call.group
        ctx.stats = call.stats  # out of reach of saved-tensor hooks, which might round the bounds
        ctx.save_for_backward(x, weight, bias, extra_for(y, residual, call.settings))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, settings, group = ctx.how
        x, weight, bias, extra = ctx.saved_tensors
        saved = Saved(x, weight, bias, ctx.stats, extra)
        if torch.is_grad_enabled() or is_batched(grad):
            found = differentiable_backward(grad, saved, settings, group is not None)
        else:
            found = run_backward(backend, grad, saved, settings, group)
        return *with_residual(found, grad, ctx.needs_input_grad[3]), None


def extra_for(y: Tensor, residual: Tensor | None, settings: Settings) -> Tensor | None:
    """`Saved.extra`. ReLU takes the output since the next layer usually saves that anyway."""
    if residual is None or settings.activation is None:
        return None
    return y if settings.activation == "relu" else residual


def with_residual(found: Gradients, grad: Tensor, needed: bool) -> tuple[Tensor | None, ...]:
    residual = grad if found.residual is None else found.residual
    return found.x, found.weight, found.bias, residual if needed else None


def is_batched(grad: Tensor) -> bool:
    """Whether backward runs under vmap, as for a vectorised Jacobian: then grad has no memory."""
    return not has_storage(grad)


def run_backward(
    backend: Backend,
    grad: Tensor,
    saved: Saved,
    settings: Settings,
    group: "dist.ProcessGroup | None",
) -> Gradients:
    # A saved-tensor hook may hand back another dtype or other strides than it was given.
    x, weight, bias, stats, extra = saved
    x = layout.dense(x)
    if stats.dtype is not reference.stats_dtype(x.device) or not stats.is_contiguous():
        stats = stats.to(reference.stats_dtype(x.device)).contiguous()
    saved = Saved(x, weight, bias, stats, None if extra is None else _readable_like(x, extra))
    grad = _readable_like(x, grad)
    if group is None:
        return backend.backward(grad, saved, settings)
    return backend.backward_in_steps(grad, saved, settings, group)


def _readable_like(x: Tensor, other: Tensor) -> Tensor:
    if other.dtype is x.dtype and layout.is_plain(other):
        return layout.laid_out_like(x, other)
    return torch.empty_like(x).copy_(other)


def differentiable_backward(
    grad: Tensor, saved: Saved, settings: Settings, synchronised: bool
) -> Gradients:
    """Backward through the reference, with forward's mask, so that it has a gradient itself."""
    if synchronised:
        raise UserError(
            "a synchronised norm has no double backward; use unsynchronised layers "
            "for a gradient penalty"
        )
    residual, grad_residual = saved.extra, None
    if saved.extra is not None and settings.activation == "relu":
        grad = grad_residual = torch.where(saved.extra <= 0, 0.0, grad)
        residual, settings = None, settings._replace(activation=None)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that each gradient is partial even where the residual depends on x.
        inputs = [t if t is None else t.view_as(t) for t in (*saved[:3], residual)]
        x, weight, bias, residual = inputs
        assert x is not None
        y, _ = reference.formula(x, weight, bias, residual, settings, saved.stats[LOW : HIGH + 1])
        wanted = [t for t in inputs if t is not None and t.requires_grad]
        grads = torch.autograd.grad(y, wanted, grad, create_graph=create_graph) if wanted else ()
    by_input = dict(zip(map(id, wanted), grads, strict=True))
    return Gradients(
        by_input[id(x)] if x.requires_grad else torch.zeros_like(x),
        by_input.get(id(weight)),
        by_input.get(id(bias)),
        by_input.get(id(residual), grad_residual),
    )
