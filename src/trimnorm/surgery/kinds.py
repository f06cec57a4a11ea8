"""Which stock class becomes which filtered one.

Types are matched exactly, since a subclass may do anything in its forward.
"""

import sys
from typing import Any, NamedTuple

from torch import nn

from trimnorm import layers
from trimnorm._torch import BatchNorm, child_slots
from trimnorm.layers.base import FilteredNorm

ORIGIN = "_stock_class"  # on a converted layer: the class that `revert` gives it


class Kind(NamedTuple):
    """What becomes of one stock class."""

    filtered: type[FilteredNorm]
    synchronised: type[FilteredNorm] = layers.SyncFilteredBatchNorm
    grouped: type[nn.Module] = nn.GroupNorm  # the stock group norm that can take its place


_TORCH: dict[type[nn.Module], Kind] = {
    nn.BatchNorm1d: Kind(layers.FilteredBatchNorm1d),
    nn.BatchNorm2d: Kind(layers.FilteredBatchNorm2d),
    nn.BatchNorm3d: Kind(layers.FilteredBatchNorm3d),
    nn.SyncBatchNorm: Kind(layers.SyncFilteredBatchNorm),
    nn.GroupNorm: Kind(layers.FilteredGroupNorm, layers.FilteredGroupNorm),
}


def kinds() -> dict[type[nn.Module], Kind]:
    # timm is slow to import, and a model can hold its layers only if it is loaded already.
    if "timm.layers" not in sys.modules:
        return _TORCH
    from trimnorm.surgery.timm_layers import KINDS

    return _TORCH | KINDS


def stock_class(layer: nn.Module) -> type[nn.Module] | None:
    """The trainable stock class that a norm stands for; None if it is not understood."""
    if "forward" in vars(layer) or (is_norm_act(layer) and "act" not in child_slots(layer)):
        return None
    own, table = type(layer), kinds()
    if own in table:
        return own
    for stock, kind in table.items():
        if own is kind.filtered:
            return vars(layer).get(ORIGIN, stock)
    if qualified_name(own) == "torchvision.ops.misc.FrozenBatchNorm2d":
        return nn.BatchNorm2d
    if qualified_name(own) == "timm.layers.norm_act.FrozenBatchNormAct2d":
        return sys.modules[own.__module__].BatchNormAct2d
    return None


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm | nn.GroupNorm) or is_frozen(module)


def is_frozen(module: nn.Module) -> bool:
    # By name: each detection library has a class of its own.
    return any("FrozenBatchNorm" in base.__name__ for base in type(module).__mro__)


def is_norm_act(layer: nn.Module) -> bool:
    """Whether dropout and an activation follow inside the layer, as in timm."""
    return any(base.__module__ == "timm.layers.norm_act" for base in type(layer).__mro__)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def channel_count(layer: Any) -> int:
    """By its tensors where it has any: pruning tools may leave the attribute behind."""
    for tensor in (layer.weight, getattr(layer, "running_mean", None)):
        if tensor is not None:
            return tensor.numel()
    return layer.num_channels if isinstance(layer, nn.GroupNorm) else layer.num_features
