"""What each operation's backward needs of the tensors that it saves.

An operation is listed only if a small error in a saved value makes a small error in the gradient.
All others keep their tensors exact: an exponential, a quotient or a softmax would amplify the
error, and so would a softplus, a sigmoid or a tanh near saturation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from trimnorm._torch import base_of_view
from trimnorm.compression.needs import (
    SIGNS,
    Clamped,
    Exact,
    Indices,
    Interval,
    Kinked,
    Need,
    Normalised,
    Shape,
    Values,
)
from trimnorm.kernels.packing import Window
from trimnorm.kernels.packing.grid import BLOCK

PACKED_TYPES = torch.float32, torch.float16, torch.bfloat16


class Call(NamedTuple):
    """One call of a torch function."""

    function: Callable
    args: tuple
    kwargs: dict
    channel_dim: int  # of the last convolution, linear layer or norm: 1 or -1

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def need_of(saved: Tensor, call: Call) -> Need:
    """Return what the backward of `call` needs of `saved`, one of the tensors that it saves."""
    if saved.dtype is torch.bool:  # a mask loses nothing as bits, whoever saves it
        return SIGNS
    rule = _RULES.get(call.function)
    need = rule(saved, call) if rule else None
    if need is None:
        return Exact(f"saved by {getattr(call.function, '__name__', call.function)}")
    if isinstance(need, Values | Clamped | Kinked | Interval) and saved.dtype not in PACKED_TYPES:
        return Exact(str(saved.dtype).removeprefix("torch."))
    return need


def is_parameter(x: object) -> bool:
    """Whether `x` is a parameter or a view of one."""
    return isinstance(x, nn.Parameter) or (
        isinstance(x, Tensor) and isinstance(base_of_view(x), nn.Parameter)
    )


def _convolution(saved: Tensor, call: Call) -> Need:
    x, weight = call.argument(0, "input"), call.argument(1, "weight")
    if not _is_copy_of(saved, x) or _is_copy_of(weight, x):
        return _WEIGHTS_OR_INPUT
    # Only the weight's gradient reads the input.
    return Values(saved.dim() - 1 - (weight.dim() - 2)) if weight.requires_grad else Shape()


def _linear(saved: Tensor, call: Call) -> Need:
    return Values(-1) if _is_copy_of(saved, call.argument(0, "input")) else _WEIGHTS_OR_INPUT


def _matrix_product(saved: Tensor, call: Call) -> Need | None:
    """A linear layer written as `x @ weight`, as in GPT-2."""
    if len(call.args) < 2 or not is_parameter(call.args[-1]):
        return None
    return Values(-1) if _is_copy_of(saved, call.args[-2]) else _WEIGHTS_OR_INPUT


def _attention(saved: Tensor, call: Call) -> Need | None:
    """The inputs of `nn.MultiheadAttention`'s linear layers: its only matrices but weights."""
    if saved.dim() != 2:
        return None
    source = _source(saved)
    is_activation = source is not None and not source.name().endswith("AccumulateGrad")
    return Values(-1) if is_activation else _WEIGHTS_OR_INPUT


def _norm(saved: Tensor, call: Call) -> Need | None:
    """The input, but not the statistics."""
    if saved.numel() != call.argument(0, "input").numel():
        return None
    if call.function in _TOKEN_NORMS:
        return Normalised(-1, (-1,))
    if call.function is F.group_norm and saved.stride(1) < BLOCK:  # a block may span samples
        return Normalised(1, tuple(range(1, saved.dim())))
    return Values(1)


def _activation(saved: Tensor, call: Call) -> Need:
    channel_dim = call.channel_dim if saved.dim() > 1 else 0
    if call.function in _BENDS:
        return Clamped(channel_dim, *_BENDS[call.function])
    return Kinked(channel_dim, 3.0) if call.function is F.hardswish else Values(channel_dim)


def _clamping(saved: Tensor, call: Call) -> Need | None:
    """An activation whose slope is constant between two bounds, and zero beyond them."""
    if call.function is F.hardsigmoid:
        low, high = -3.0, 3.0
    elif call.function is F.relu6:
        low, high = 0.0, 6.0
    else:
        low, high = call.argument(1, "min_val", -1.0), call.argument(2, "max_val", 1.0)
    middle = (low + high) / 2
    return Interval(low, high, -math.inf, middle) if math.isfinite(middle) else None


def _gate(saved: Tensor, call: Call) -> Need | None:
    """A product with an activation's output or a parameter, as in squeeze-excite or SwiGLU."""
    for factor in call.args:
        source = _source(factor) if isinstance(factor, Tensor) else None
        if is_parameter(factor) or (source is not None and source.name().startswith(_GATE_NODES)):
            return _activation(saved, call)
    return None


def _dropout(saved: Tensor, call: Call) -> Need | None:
    """The CPU saves its mask as floats that are 0 or 1 / (1 − p)."""
    if saved.requires_grad:
        return None
    kept = torch.ones(1, dtype=saved.dtype, device="cpu").div_(1 - call.argument(1, "p", 0.5))
    return Interval(0.0, math.nan, 0.0, kept.item())


def _max_pool(saved: Tensor, call: Call) -> Need | None:
    if saved.is_floating_point():
        # Elsewhere, as on Apple's GPUs, backward may look for the maximum in the input again.
        return Shape() if saved.is_cpu or saved.is_cuda else None
    if not (dims := _MAX_POOLS.get(call.function)):  # an adaptive one's windows vary
        return None
    kernel = call.argument(1, "kernel_size")
    given = (
        kernel,
        call.argument(2, "stride") or kernel,
        call.argument(3, "padding", 0),
        call.argument(4, "dilation", 1),
    )
    per_dim = (torch.tensor(each, device="cpu").expand(dims).tolist() for each in given)
    window = Window(tuple(call.argument(0, "input").shape[-dims:]), *map(tuple, per_dim))
    is_dense = saved.is_contiguous() or saved.movedim(1, -1).is_contiguous()
    return Indices(window) if is_dense and math.prod(window.kernel_size) <= 256 else None


def _is_copy_of(saved: Tensor, x: Tensor) -> bool:
    """Whether `saved` is `x`, or what an operation made of it by casting, padding or reshaping."""
    if saved.untyped_storage() is x.untyped_storage():
        return True
    return x.grad_fn is not None and _source(saved) is _source(x)


def _source(x: Tensor) -> Node | None:
    """Return the graph node that computed the values of `x`, before any cast or reshaping."""
    node = x.grad_fn
    while node is not None and node.name().startswith(_RESHAPING_NODES):
        node = node.next_functions[0][0]
    return node


def _named(*names: str) -> list[Callable]:
    """Return each way to call these operations: in `F`, in `torch`, as a method, and in place."""
    spellings = [spelling for name in names for spelling in (name, f"{name}_")]
    homes = F, torch, Tensor
    return [getattr(home, name) for home in homes for name in spellings if hasattr(home, name)]


_WEIGHTS_OR_INPUT = Exact("a cast of weights or of the input")
_RESHAPING_NODES = (
    *("ToCopy", "Clone", "ConstantPadNd", "View", "UnsafeView", "Reshape", "Expand"),
    *("Squeeze", "Unsqueeze", "TBackward", "Transpose", "Permute", "Split"),
)
_GATE_NODES = "Sigmoid", "Hardsigmoid", "Tanh", "Relu", "Silu", "Gelu"
CONVOLUTIONS = _named(*(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)))
_CHANNEL_NORMS = F.batch_norm, F.group_norm, F.instance_norm
_TOKEN_NORMS = F.layer_norm, F.rms_norm
_MAX_POOLS = {  # to the number of pooled dimensions
    function: n
    for n in (1, 2, 3)
    for function in _named(f"max_pool{n}d", f"max_pool{n}d_with_indices")
}
_ADAPTIVE_MAX_POOLS = _named(*(f"adaptive_max_pool{n}d" for n in (1, 2, 3)))
_AVERAGE_POOLS = _named(*(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3)))
_BENDS = {  # beyond these bounds, the slope is within 0.0001 of its limit
    **dict.fromkeys(_named("gelu"), (-5.0, 5.0)),
    **dict.fromkeys(_named("silu", "mish"), (-12.0, 12.0)),
    **dict.fromkeys(_named("elu", "selu"), (-17.0, 1.0)),  # elu + 1 may be divided by
}

# An activation has no channel dimension of its own, so it takes that of the last of these.
CHANNEL_DIMS = {
    **dict.fromkeys([*CONVOLUTIONS, *_CHANNEL_NORMS], 1),
    **dict.fromkeys([F.linear, torch.addmm, *_TOKEN_NORMS], -1),
}
_RULES: dict[Callable, Callable[[Tensor, Call], Need | None]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    F.linear: _linear,
    F.multi_head_attention_forward: _attention,
    **dict.fromkeys([*_named("matmul", "mm", "addmm"), Tensor.__matmul__], _matrix_product),
    **dict.fromkeys([*_CHANNEL_NORMS, *_TOKEN_NORMS], _norm),
    **dict.fromkeys(_named("relu", "leaky_relu"), lambda saved, call: SIGNS),
    **dict.fromkeys(_named("relu6", "hardtanh", "hardsigmoid"), _clamping),
    **dict.fromkeys([*_BENDS, *_named("hardswish", "prelu"), F.glu], _activation),
    **dict.fromkeys(_named("mul"), _gate),
    **dict.fromkeys(_named("dropout"), _dropout),
    **dict.fromkeys([*_MAX_POOLS, *_ADAPTIVE_MAX_POOLS], _max_pool),
    **dict.fromkeys([*_AVERAGE_POOLS, F.pad], lambda saved, call: Shape()),
}
