"""Open the models that earlier releases pickled whole, with a plain `torch.load`.

A pickle names each class by its module's path. Importing any such path imports trimnorm first,
which puts a stand-in for each old module into `sys.modules`.
"""

import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import NamedTuple

from torch import nn

from trimnorm._torch import child_slots
from trimnorm.errors import UserError
from trimnorm.layers import SyncFilteredBatchNorm
from trimnorm.surgery.fused import fused_class, update_fusion
from trimnorm.surgery.kinds import STOCK_CLASS, filtered_classes
from trimnorm.surgery.replacement_check import ReplacementCheck

_OLD_BLOCKS = dict.fromkeys(["FusedBasicBlock", "FusedBottleneck"], f"{__name__}:OldFusedBlock")
_TIMM_NORMS = "FilteredBatchNormAct2d", "SyncFilteredBatchNormAct", "FilteredGroupNormAct"

# For each module that is gone: the names that pickles hold, and where to find each now.
OLD_MODULES: dict[str, dict[str, str]] = {
    "trimnorm.layers.sample_guard": {"SampleGuard": "trimnorm.guards.samples:SampleGuard"},
    "trimnorm.surgery.alarm": {"Alarm": f"{__name__}:OldReplacementCheck"},
    "trimnorm.surgery.fusion": {"_InsideBlock": "torch.nn:Identity"},
    "trimnorm.surgery.guard": {"Guard": f"{__name__}:OldReplacementCheck"},
    "trimnorm.surgery.marks": {"Fusion": f"{__name__}:OldFusion"},
    "trimnorm.surgery.owners": {"blank": f"{__name__}:new_fused"},
    "trimnorm.surgery.timm_layers": {
        **_OLD_BLOCKS,
        **{name: f"trimnorm.surgery.timm_norms:{name}" for name in _TIMM_NORMS},
    },
    "trimnorm.surgery.torchvision_blocks": _OLD_BLOCKS,
}

# Attributes that the first release set: on a fused norm, on its placeholder, and on their parent.
_FUSED, _FUSION, _CHILDREN = "_trimnorm_fused", "_trimnorm_fusion", "_trimnorm_watched"


def register_old_modules() -> None:
    """Make each path of `OLD_MODULES` importable. A name is only looked up when it is asked for."""

    def look_up(path: str, name: str) -> object:
        if name not in OLD_MODULES[path]:
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return pkgutil.resolve_name(OLD_MODULES[path][name])

    for path in OLD_MODULES:
        sys.modules[path] = module = module_from_spec(ModuleSpec(path, loader=None))
        vars(module)["__getattr__"] = partial(look_up, path)


class OldFusion(NamedTuple):
    """The first release's record of an activation that it had moved into the norms before it.

    It is an attribute of the `nn.Identity` that stood in for the activation.
    """

    activation: nn.Module
    norms: tuple[nn.Module, ...]
    block_class: type[nn.Module] | None  # the stock class of the parent, for a residual block


def upgrade_fusion(model: nn.Module) -> None:
    """Take the activations out of the first release's fused norms, and fuse them in today's way.

    The old form computes the same and is as fast, and a stock `nn.Sequential` runs no code of ours
    as it loads. So most models keep that form until `convert` or `revert` calls this.
    """
    modules = {*model.modules()}
    for parent in list(modules):
        modules.update(vars(parent).get(_CHILDREN, {}).values())  # placeholders since replaced
    placeholders = [module for module in modules if _FUSION in vars(module)]
    for placeholder in placeholders:
        activation, norms, _ = vars(placeholder).pop(_FUSION)
        # A pair that a slice has parted stays as it is, with the activation as the norm's own.
        if all(norm in modules and _FUSED in vars(norm) for norm in norms):
            placeholder.__class__, placeholder.inplace = type(activation), activation.inplace
            for norm in norms:
                vars(norm).update(activation=None, _fuse=True)
    for module in modules:
        vars(module).pop(_FUSED, None)
    if placeholders:
        update_fusion(model)


class OldFusedBlock(nn.Module):
    """Stands in for the first release's fused residual blocks, and turns into today's on load."""

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        children = [*child_slots(self).values(), *vars(self).get(_CHILDREN, {}).values()]
        records = [getattr(child, _FUSION) for child in children if hasattr(child, _FUSION)]
        self.__class__ = next(record.block_class for record in records if record.block_class)
        upgrade_fusion(self)


class OldReplacementCheck(ReplacementCheck):
    """Both releases' hook. The first one's also notices an edit to a fused activation."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(handle=state["handle"], parents=state.get("parents", state.get("owners")))

    def check(self, parent: nn.Module, old: nn.Module, path: tuple[str, ...]) -> None:
        if _FUSION in vars(old):
            raise UserError(
                f"the activation {'.'.join(path)!r} has been moved or replaced, but the first "
                "release fused it into the norm before it; call trimnorm.convert(model, fuse=True) "
                "with the model's settings, or trimnorm.revert(model)"
            )
        super().check(parent, old, path)


def new_fused(stock: type[nn.Module]) -> nn.Module:
    """Return an empty fused module for the second release's pickles, which name only `stock`."""
    return object.__new__(fused_class(stock))


def upgrade_synchronised(layer: nn.Module) -> None:
    """Give a converted 1D or 3D norm today's synchronised class. Both releases had only one."""
    stock, cls = vars(layer).get(STOCK_CLASS), type(layer)
    if cls is SyncFilteredBatchNorm and stock in (nn.BatchNorm1d, nn.BatchNorm3d):
        _, layer.__class__ = filtered_classes()[stock]
