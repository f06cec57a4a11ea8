"""Brings the first release's fused models to today's form as they load. Only pickle imports this.

There, a fused norm had the activation as its own, and an `nn.Identity` with a `Fusion` record stood
in the activation's place. Loading a stock `nn.Sequential` runs no code of ours, so importing this
module extends `nn.Module.__setstate__`. It leaves every module without those marks as it is.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from trimnorm._torch import children_so_far
from trimnorm.surgery import fusion
from trimnorm.surgery.kinds import qualified_name

_ON_NORM, _ON_PLACEHOLDER = "_trimnorm_fused", "_trimnorm_fusion"
_BLOCKS = [
    f"{library}.models.resnet.{name}"
    for library in ("timm", "torchvision")
    for name in ("BasicBlock", "Bottleneck")
]


class Fusion(NamedTuple):
    activation: Any
    norms: tuple[Any, ...]
    block_class: type[nn.Module] | None


def _upgrade(owner: nn.Module) -> None:
    """Pair by position. A norm that a slice has parted from its placeholder stays as it was."""
    waiting = _marked([owner])  # timm's norm-act layers hold their own placeholder
    for child in owner.children():
        if _ON_PLACEHOLDER in vars(child) and waiting:
            _become_activation(child)
            _give_up_activations(waiting)
            waiting = []
        else:
            waiting += _marked(child.modules())
    if qualified_name(type(owner)) in _BLOCKS:  # torchvision's have one ReLU for all their norms
        _give_up_activations(waiting)
    fusion.settle(owner)


def _marked(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if _ON_NORM in vars(module)]


def _become_activation(placeholder: Any) -> None:
    activation = vars(placeholder).pop(_ON_PLACEHOLDER).activation
    placeholder.__class__, placeholder.inplace = type(activation), activation.inplace


def _give_up_activations(norms: list[Any]) -> None:
    for norm in norms:
        vars(norm).pop(_ON_NORM, None)
        norm.activation, norm._fuse = None, True


def _set_state_and_upgrade(module: nn.Module, state: Any) -> None:
    _set_state(module, state)
    # Any module of the process comes here, also one that is half built, so none of its code runs.
    marks = (getattr(child, "__dict__", ()) for child in children_so_far(module))
    if any(_ON_NORM in names or _ON_PLACEHOLDER in names for names in marks):
        _upgrade(module)


_set_state = nn.Module.__setstate__
nn.Module.__setstate__ = _set_state_and_upgrade  # type: ignore[method-assign]
