"""Decide whether a module is a normalisation layer, and of which type."""

import re
from typing import Literal

from torch import nn

from trimnorm._torch import BatchNorm, NormBase

NormType = Literal["batch", "frozen", "group", "other"]

# Libraries write norms of their own that share only a name: LlamaRMSNorm, LayerNorm2d.
_NORM_NAME = re.compile(r"(?<!Weight)(?<!Spectral)Norm(?![a-z])")


def norm_type(module: nn.Module) -> NormType | None:
    """Return the type of a normalisation layer, or None for any other module.

    The types are "batch" and "group" for torch's layers and their subclasses, ours included;
    "frozen" for a detection library's `FrozenBatchNorm`; and "other" for layer, RMS and instance
    norms, and any class that is named as a norm. A module that only holds a norm is not one.
    """
    if isinstance(module, BatchNorm):
        return "batch"
    if isinstance(module, nn.GroupNorm):
        return "group"
    if any("FrozenBatchNorm" in base.__name__ for base in type(module).__mro__):
        return "frozen"
    if isinstance(module, NormBase | nn.LayerNorm | nn.RMSNorm):
        return "other"
    named = _NORM_NAME.search(type(module).__name__) and not isinstance(module, nn.Sequential)
    return "other" if named and not any(map(is_norm, module.children())) else None


def is_norm(module: nn.Module) -> bool:
    """Return whether the module is a normalisation layer of any type."""
    return norm_type(module) is not None
