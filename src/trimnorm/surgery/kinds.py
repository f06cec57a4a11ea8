"""Map stock norm classes to filtered ones, and back.

Classes are matched exactly, since a subclass may do anything in its forward.
"""

import sys

from torch import nn

from trimnorm._torch import BatchNorm, child_slots
from trimnorm.common.operations import has_replaced_forward
from trimnorm.layers import batch, group, sync
from trimnorm.layers.base import FilteredNorm

# A layer that `convert` can meet. A frozen norm is neither, but has a batch norm's tensors and eps.
Norm = BatchNorm | nn.GroupNorm
FilteredClasses = dict[type[nn.Module], tuple[type[FilteredNorm], type[FilteredNorm]]]

STOCK_CLASS = "_stock_class"  # an attribute of a converted layer: the class that `revert` restores

_TORCH_CLASSES: FilteredClasses = {
    nn.BatchNorm1d: (batch.FilteredBatchNorm1d, sync.SyncFilteredBatchNorm1d),
    nn.BatchNorm2d: (batch.FilteredBatchNorm2d, sync.SyncFilteredBatchNorm),
    nn.BatchNorm3d: (batch.FilteredBatchNorm3d, sync.SyncFilteredBatchNorm3d),
    nn.SyncBatchNorm: (sync.SyncFilteredBatchNorm, sync.SyncFilteredBatchNorm),
    nn.GroupNorm: (group.FilteredGroupNorm, group.FilteredGroupNorm),
}


def filtered_classes() -> FilteredClasses:
    """Return, for each stock class, its filtered form and the one for `sync=True`."""
    # timm is slow to import, and a model holds its layers only if it is loaded already.
    if "timm.layers" not in sys.modules:
        return _TORCH_CLASSES
    from trimnorm.surgery import timm_norms

    return _TORCH_CLASSES | timm_norms.FILTERED_CLASSES


def stock_class(layer: nn.Module) -> type[nn.Module] | None:
    """Return the trainable stock class that a norm stands for, or None if we do not know it."""
    if has_replaced_forward(layer) or (is_timm_norm_act(layer) and "act" not in child_slots(layer)):
        return None
    cls, table = type(layer), filtered_classes()
    if cls in table:
        return cls
    if STOCK_CLASS in vars(layer) and cls in table[vars(layer)[STOCK_CLASS]]:
        return vars(layer)[STOCK_CLASS]
    match cls.__module__, cls.__qualname__:
        case "torchvision.ops.misc", "FrozenBatchNorm2d":
            return nn.BatchNorm2d
        case "timm.layers.norm_act", "FrozenBatchNormAct2d":
            return sys.modules[cls.__module__].BatchNormAct2d
    return next((stock for stock, (filtered, _) in table.items() if cls is filtered), None)


def is_timm_norm_act(layer: nn.Module) -> bool:
    """Return whether this is one of timm's norms, which run `drop` and `act` after normalising."""
    return any(base.__module__ == "timm.layers.norm_act" for base in type(layer).__mro__)
