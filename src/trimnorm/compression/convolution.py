"""A convolution's backward on the CPU, a few samples at a time.

Unless its operands are channels-last, oneDNN copies them all into a layout of its own. Once the
saved tensors are packed, those copies make the peak of a step: a fifth of it in a ResNet-50.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import has_torch_function

from trimnorm._torch import convolution_backend, has_storage, saved_by
from trimnorm.compression.rules import Call

_MOST_PARTS = 4
_BYTES_PER_THREAD = 1 << 20  # in a part; with less, threads would wait for work
_GEOMETRY = "stride", "padding", "dilation", "transposed", "output_padding", "groups"


def convolve(call: Call) -> Tensor:
    """Run a convolution as usual, and give a large one on the CPU a backward in parts."""
    y = call.function(*call.args, **call.kwargs)
    x, weight, bias = (
        call.argument(0, "input"),
        call.argument(1, "weight"),
        call.argument(2, "bias"),
    )
    node = y.grad_fn
    if has_torch_function((x, weight)) or node is None or node.name() != "ConvolutionBackward0":
        return y
    if not (y.is_cpu and y.is_contiguous() and y.is_floating_point()):
        return y
    smallest = max(_BYTES_PER_THREAD * torch.get_num_threads(), 4 * weight.nbytes)
    parts = min(_MOST_PARTS, len(y), max(x.nbytes, y.nbytes) // smallest)
    if parts < 2:
        return y
    geometry = [saved_by(node, name) for name in _GEOMETRY]
    # Take over autocast's casts and the padding for "same". But not the node's stand-in for a leaf,
    # which would lose its link to that leaf along with the node.
    x, weight = (
        given if (given.dtype, given.shape) == (saved.dtype, saved.shape) else saved
        for given, saved in ((x, saved_by(node, "input")), (weight, saved_by(node, "weight")))
    )
    # Torch may give a small part to a slow kernel that unfolds it, once for each tap of the filter.
    whole, part = (
        convolution_backend(each, weight, None, *geometry) for each in (x, x[: len(x) // parts])
    )
    if part != whole and weight[0, 0].numel() > 1:
        return y
    y, node = y.detach(), None
    return _BackwardInParts.apply(x, weight, bias, y.detach, geometry, parts)


class _BackwardInParts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output: Callable[[], Tensor],  # a tensor that came in could not be changed in place later
        geometry: list,
        parts: int,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.parts = geometry, parts  # type: ignore[attr-defined]
        return output()

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]

        def gradients(grad: Tensor, x: Tensor, *wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
            arguments = grad, x, weight, [grad.shape[1]], *ctx.geometry, wanted
            return torch.ops.aten.convolution_backward(*arguments)

        if torch.is_grad_enabled() or not has_storage(grad):  # double backward, or under vmap
            return *gradients(grad, x, needs_x, needs_weight, needs_bias), None, None, None

        grads = grad.tensor_split(ctx.parts)
        grad_x = grad_weight = grad_bias = None
        if needs_weight:
            dtype = torch.promote_types(weight.dtype, torch.float32)  # autograd casts it back
            grad_weight = torch.zeros_like(weight, dtype=dtype)
            for part, grad_part in enumerate(grads):
                x_part = x.tensor_split(ctx.parts)[part]
                grad_weight += gradients(grad_part, x_part, False, True, False)[1]
            del x_part
        if needs_bias:
            grad_bias = grad.sum([0, *range(2, grad.dim())])
        if needs_x:
            shape = x.shape
            del x  # so that its gradient can take its place
            grad_x = grad.new_empty(shape)
            for grad_part, out in zip(grads, grad_x.tensor_split(ctx.parts), strict=True):
                out.copy_(gradients(grad_part, out, True, False, False)[0])  # reads only its shape
        return grad_x, grad_weight, grad_bias, None, None, None
