"""What `convert` notes on a model's modules, so that copies and slices carry it along."""

from typing import Any, NamedTuple

from torch import nn

ORIGIN = "_stock_class"  # on a converted layer: the class that `revert` gives it
FUSED = "_trimnorm_fused"  # on a norm whose activation `convert` moved into it
FUSION = "_trimnorm_fusion"  # on the placeholder that this left behind: a `Fusion`
WATCHED = "_trimnorm_watched"  # on the owner of either: them, by name


class Fusion(NamedTuple):
    activation: Any
    norms: tuple[Any, ...]
    block_class: type[nn.Module] | None  # the owner's class, if that was swapped


def fusion_of(module: nn.Module) -> Fusion | None:
    return module.__dict__.get(FUSION)


def watched(owner: nn.Module) -> dict[str, Any]:
    return owner.__dict__.get(WATCHED, {})
