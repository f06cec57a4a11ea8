"""The two memory layouts that the kernels read.

Planar is (N, C, plane), as in NCHW. Interleaved is (rows, C): channels-last, and any input whose
planes hold one value.
"""

import torch
from torch import Tensor

from trimnorm._torch import is_lazy_zero
from trimnorm.kernels.contract import Inputs

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_plain(tensor: Tensor | None) -> bool:
    """Whether its address holds its values. Not so for a subclass, or a lazy zero or negation."""
    return tensor is None or (
        type(tensor) in _PLAIN_TYPES and not is_lazy_zero(tensor) and not tensor.is_neg()
    )


def memory_format(x: Tensor) -> torch.memory_format:
    """The format in which the stock layer would return its output."""
    if x.is_contiguous() or x.dim() not in _CHANNELS_LAST or x.stride(1) != 1:
        return torch.contiguous_format
    return _CHANNELS_LAST[x.dim()]


def dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else x.contiguous(memory_format=memory_format(x))


def laid_out_like(x: Tensor, other: Tensor) -> Tensor:
    """`other`, of dense x's shape, with its values in the same order in memory."""
    if x.is_contiguous():  # the usual case, and a keyword takes torch long to parse
        return other.contiguous()
    return other.contiguous(memory_format=memory_format(x))


def all_dense(inputs: Inputs) -> Inputs:
    x, weight, bias, residual = inputs
    if residual is None and x.is_contiguous():
        return inputs
    x = dense(x)
    return Inputs(x, weight, bias, None if residual is None else laid_out_like(x, residual))


def extent(x: Tensor) -> tuple[int, int, int]:
    """Dense, non-empty x as contiguous (rows, channels, plane); plane is 1 if interleaved."""
    shape = x.shape
    channels = shape[1]
    per_channel = x.numel() // channels
    if x.is_contiguous():
        return shape[0], channels, per_channel // shape[0]
    return per_channel, channels, 1


def new_table(x: Tensor, *rows: int) -> Tensor:
    return torch.empty(*rows, x.shape[1], dtype=torch.float64, device=x.device)
