"""A layer's training call, with nothing left to decide.

Python takes several times as long as a small layer's kernels. So this does what `autograd` and
`backend` do, for one signature of the plainest kind, in a quarter of the calls.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trimnorm._torch import has_storage
from trimnorm.kernels import layout
from trimnorm.kernels.autograd import Call, backward_of
from trimnorm.kernels.contract import Inputs, Running, Saved
from trimnorm.kernels.cpu.memory import add_one, empty_like
from trimnorm.kernels.cpu.plan import Plan

_NO_RUNNING = None, None, 0.0, None


@dataclass(slots=True)
class Shortcut:
    """A planned call, for dense x with γ and β that the kernels can read, and no residual."""

    call: Call  # for a backward that is out of the ordinary
    forward: Plan
    backward: Plan
    stats_shape: tuple[int, ...]
    strides: tuple[int, ...]  # of x

    def __call__(self, inputs: Inputs, running: Running | None, tally: Tensor) -> Tensor:
        return _Normalise.apply((self, running or _NO_RUNNING, tally), *inputs[:3])


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        shortcut, (mean, var, momentum, steps), tally = rest
        y, stats = empty_like(x), tally.new_empty(shortcut.stats_shape)
        tensors = x, weight, bias, None, stats, y, None, None, None, None, mean, var, tally
        shortcut.forward.launch((*tensors, None, None, None), momentum)
        if steps is not None:
            add_one(steps)
        ctx.shortcut, ctx.stats = shortcut, stats
        ctx.addresses = x.data_ptr(), weight.data_ptr(), bias.data_ptr()
        ctx.save_for_backward(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shortcut, stats, (x, weight, bias) = ctx.shortcut, ctx.stats, ctx.saved_tensors
        if (
            torch.is_grad_enabled()
            or not (
                has_storage(grad) and layout.is_plain(grad) and grad.stride() == shortcut.strides
            )
            # A saved-tensor hook may hand back other tensors than it was given.
            or ctx.addresses != (x.data_ptr(), weight.data_ptr(), bias.data_ptr())
        ):
            return None, *backward_of(shortcut.call, grad, Saved(x, weight, bias, None, stats))[:3]
        found = empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
        tensors = x, weight, bias, None, stats, *found, None, grad, None, None, None
        shortcut.backward.launch((*tensors, None, None, None))
        return None, *found
