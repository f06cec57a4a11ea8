"""Run a norm and the activation after it as one kernel call, with both modules left in place.

The parent of such a pair, a `Sequential` or a known residual block, becomes a subclass of its own
class. That subclass's forward decides at each call whether fusing could make a visible difference.
"""

import sys

from torch import nn

from trimnorm.kernels.activations import name_of
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.fused.base import Fused, FusedSequential, subclass


def update_fusion(model: nn.Module) -> None:
    """Give the fusing class to each parent of a norm that may fuse, and take it from the rest."""
    for module in model.modules():
        children = list(module.children())
        has_norm = any(isinstance(child, FilteredNorm) and child._fuse for child in children)
        cls = module.unfused_class() if isinstance(module, Fused) else type(module)
        if has_norm and any(map(name_of, children)):
            cls = fused_class(cls)
        if cls is not type(module):
            module.__class__ = cls


def fused_class(stock: type[nn.Module]) -> type[nn.Module]:
    """Return the subclass that fuses, or `stock` itself if its forward is not one that we know."""
    methods = "forward", "__iter__", "__call__"
    if all(getattr(stock, name, None) is getattr(nn.Sequential, name) for name in methods):
        return subclass(FusedSequential, stock)

    # These libraries are slow to import, and a model holds their modules only if they are loaded.
    mixins: dict[type[nn.Module], type[Fused]] = {}
    if "torchvision.models.resnet" in sys.modules:
        from trimnorm.surgery.fused import torchvision_resnet

        mixins |= torchvision_resnet.MIXINS
    if "timm.models.resnet" in sys.modules:
        from trimnorm.surgery.fused import timm_resnet

        mixins |= timm_resnet.MIXINS
    return subclass(mixins[stock], stock) if stock in mixins else stock
