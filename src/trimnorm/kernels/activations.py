"""The activations that a norm can apply itself, one row each.

A new one also needs its forms in `cpu/activations.py` and `gpu/activations.py`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Activation(NamedTuple):
    module: type[nn.Module]  # what fusion takes in, and `revert` puts back
    forward: Callable[[Tensor], Tensor]  # of z, in plain torch and any float dtype
    backward: Callable[[Tensor, Tensor], Tensor]  # of the output's gradient and z
    # Its slope is picked by comparisons that come out the same for the output as for z. After a
    # residual the output is then saved, as the next layer usually does anyway; else the residual.
    from_output: bool = False
    idempotent: bool = False  # applying it twice does no harm
    arguments: Mapping[str, Any] = {}  # of `module`, such as a slope; with others it is not fused


def _relu_backward(grad: Tensor, z: Tensor) -> Tensor:
    return torch.where(z <= 0, 0.0, grad)


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    gate = torch.sigmoid(z)
    return grad * gate * (1 + z * (1 - gate))


ACTIVATIONS = {
    "relu": Activation(nn.ReLU, F.relu, _relu_backward, from_output=True, idempotent=True),
    "silu": Activation(nn.SiLU, F.silu, _silu_backward),
}


def activate(z: Tensor, residual: Tensor | None, name: str | None) -> Tensor:
    if residual is not None:
        z = z + residual
    return z if name is None else ACTIVATIONS[name].forward(z)


def saves_output(name: str | None) -> bool:
    return name is not None and ACTIVATIONS[name].from_output


def name_of(module: nn.Module | None) -> str | None:
    """The row that computes just what this module does, if there is one."""
    for name, row in ACTIVATIONS.items():
        if type(module) is row.module and row.arguments.items() <= vars(module).items():
            return name
    return None
