"""The activations that a norm can apply itself, one row each.

A new one also needs its forms in `cpu/activations.py` and `gpu/activations.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAKY_SLOPE = 0.01  # `nn.LeakyReLU`'s default


class Activation(NamedTuple):
    module: type[nn.Module]  # what fusion takes in, and `revert` puts back; default arguments only
    forward: Callable[[Tensor], Tensor]  # of z, in plain torch and any float dtype
    backward: Callable[[Tensor, Tensor], Tensor]  # of the output's gradient and z
    # Its slope is picked by comparisons that come out the same for the output as for z. After a
    # residual the output is then saved, as the next layer usually does anyway; else the residual.
    from_output: bool = False
    kinks: tuple[float, ...] = ()  # where its slope jumps; at most two


def _relu_backward(grad: Tensor, z: Tensor) -> Tensor:
    return torch.where(z <= 0, 0.0, grad)


def _relu6_backward(grad: Tensor, z: Tensor) -> Tensor:
    return torch.where((z <= 0) | (z >= 6), 0.0, grad)


def _leaky_relu_backward(grad: Tensor, z: Tensor) -> Tensor:
    return torch.where(z > 0, grad, grad * LEAKY_SLOPE)


def _hardswish_backward(grad: Tensor, z: Tensor) -> Tensor:
    return torch.where(z <= -3, 0.0, torch.where(z < 3, grad * (z / 3 + 0.5), grad))


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    gate = torch.sigmoid(z)
    return grad * gate * (1 + z * (1 - gate))


def _gelu_backward(grad: Tensor, z: Tensor) -> Tensor:
    density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return grad * (0.5 * (1 + torch.erf(z * math.sqrt(0.5))) + z * density)


ACTIVATIONS = {
    "relu": Activation(nn.ReLU, F.relu, _relu_backward, from_output=True, kinks=(0.0,)),
    # Not from the output: in bfloat16, all from 5.985 on is rounded to 6.
    "relu6": Activation(nn.ReLU6, F.relu6, _relu6_backward, kinks=(0.0, 6.0)),
    "leaky_relu": Activation(
        nn.LeakyReLU, F.leaky_relu, _leaky_relu_backward, from_output=True, kinks=(0.0,)
    ),
    "hardswish": Activation(nn.Hardswish, F.hardswish, _hardswish_backward, kinks=(-3.0, 3.0)),
    "silu": Activation(nn.SiLU, F.silu, _silu_backward),
    "gelu": Activation(nn.GELU, F.gelu, _gelu_backward),
}


def activate(z: Tensor, residual: Tensor | None, name: str | None) -> Tensor:
    if residual is not None:
        z = z + residual
    return z if name is None else ACTIVATIONS[name].forward(z)


def saves_output(name: str | None) -> bool:
    return name is not None and ACTIVATIONS[name].from_output


def name_of(module: nn.Module | None) -> str | None:
    """The row that computes just what this module does, if there is one."""
    name, constants = _BY_TYPE.get(type(module), (None, None))
    return name if name is not None and _constants(module) == constants else None


def _constants(module: nn.Module | None) -> dict[str, object]:
    """What decides a stock activation's values, such as a slope or bounds."""
    names = getattr(module, "__constants__", ())
    return {name: getattr(module, name, None) for name in names if name != "inplace"}


# Worked out once, since fusion asks at every call.
_BY_TYPE: dict[type, tuple[str, dict[str, object]]] = {
    row.module: (name, _constants(row.module())) for name, row in ACTIVATIONS.items()
}
