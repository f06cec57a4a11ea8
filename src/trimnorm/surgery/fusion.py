"""Choose the modules that fuse a norm with what follows it. Only their classes change."""

from torch import nn

from trimnorm.kernels.activations import name_of
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.owners import fused_class, unfused_class

_InsideBlock = nn.Identity  # named by the first release's pickles; see `marks.py`


def settle(module: nn.Module) -> None:
    """Make it an owner if it holds an activation and a norm that may fuse, and else stock."""
    children = list(module.children())
    has_norm = any(isinstance(child, FilteredNorm) and child._fuse for child in children)
    cls = unfused_class(module)
    if has_norm and any(map(name_of, children)):
        cls = fused_class(cls)
    if cls is not type(module):
        module.__class__ = cls
