"""Eager autograd for a norm inside `trimnorm.compress`, which saves codes in place of its input."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from trimnorm._torch import has_storage, set_saved_tensor_hooks, without_function_modes
from trimnorm.kernels import contract, dispatch, layout
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.kernels.autograd import Call, differentiable_backward, extra_for, with_residual
from trimnorm.kernels.block import Block
from trimnorm.kernels.contract import Codes, Coding, Inputs, Saved

# With fewer values to a column, the codebook would take more than the codes save.
FEWEST_VALUES = 4 * contract.CODEBOOK_ROWS
# Below its kink an activation is flat, or nearly, so those values have little say in any gradient.
FAVOUR = 2.0
_X, _EXTRA = 0, 3  # places among the saved tensors


def applies(block: Block, call: Call, inputs: Inputs) -> bool:
    """Whether this call can save codes, and the block wants it to."""
    x = inputs.x
    columns = x.shape[1] * (x.shape[0] if call.num_groups else 1)
    return (
        x.numel() >= FEWEST_VALUES * columns > 0
        and any(tensor is not None and tensor.requires_grad for tensor in inputs)
        and dispatch.writes_codes(call.backend, x, block.bits)
        and block.accepts(x)
    )


def normalise(block: Block, call: Call, inputs: Inputs) -> Tensor:
    """The same output as `autograd.Normalise`, bit for bit."""
    x, residual, activation = inputs.x, inputs.residual, call.settings.activation
    row = None if activation is None else ACTIVATIONS[activation]
    spare = int(call.settings.threshold != math.inf)
    coding = Coding(block.bits, spare, 0.0, math.inf, 1.0)
    if row is not None and residual is None:
        kink, second_kink, *_ = *(row.kinks or (0.0,)), math.inf
        coding = Coding(block.bits, spare, kink, second_kink, FAVOUR)

    with without_function_modes():
        codes = call.backend.new_codes(x, coding, call.num_groups)
        y = _Normalise.apply(call, codes, *inputs)
        # Autograd keeps x's place in the graph, for a double backward, but none of its memory.
        placeholder = x.new_zeros(()).expand(x.shape)
        set_saved_tensor_hooks(y, _X, lambda _: None, lambda _: placeholder)
        block.replaced(x, codes.data.nbytes + codes.codebook.nbytes)
        if residual is None:
            like = placeholder, layout.memory_format(x)
            block.rebuilds(y, functools.partial(_rebuild, call, codes, *like, activation))
        elif row is not None and (row.from_output or not row.kinks):
            # The block keeps signs exact, but would move a residual across a kink.
            set_saved_tensor_hooks(y, _EXTRA, block.pack, block.unpack)
    return y


def _rebuild(
    call: Call,
    codes: Codes,
    like: Tensor,
    memory_format: torch.memory_format,
    activation: str | None,
) -> Tensor:
    with torch.no_grad(), without_function_modes():
        out = torch.empty_like(like, memory_format=memory_format)
        fill = call.backend.group_rebuild if call.num_groups else call.backend.rebuild
        fill(codes, out, activation)
    return out


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, codes: Codes, *tensors: Tensor) -> Tensor:
        inputs = Inputs(*tensors)
        y = call.forward(inputs, codes)
        ctx.call, ctx.coding, ctx.memory_format = call, codes.coding, layout.memory_format(inputs.x)
        extra = extra_for(y, inputs.residual, call.settings)
        ctx.save_for_backward(*inputs[:3], extra, codes.data, codes.codebook)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, (placeholder, weight, bias, extra, data, codebook) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() or not has_storage(grad):
            # With these two rows, what is rebuilt is x itself.
            scale = torch.ones_like(codebook[:1])
            of_x = torch.cat([codebook[: contract.SCALE], scale, codebook[None, contract.CENTRE]])
            x = _rebuild(call, Codes(data, of_x, ctx.coding), placeholder, ctx.memory_format, None)
            saved = Saved(x + placeholder, weight, bias, extra, call.stats)
            found = differentiable_backward(grad, saved, call.settings, call.group is not None)
        else:
            # The gradient stands for x's shape, dtype and layout.
            grad = grad.contiguous(memory_format=ctx.memory_format)
            codes = Codes(data, codebook, ctx.coding)
            found = call.backward(grad, Saved(grad, weight, bias, extra, call.stats, codes))
        return None, None, *with_residual(found, grad, ctx.needs_input_grad[5])
