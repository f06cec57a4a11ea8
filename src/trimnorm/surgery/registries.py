"""Enter our layers in the tables of libraries that know batch norm by its exact type.

Each entry is made when that library is imported, whether before trimnorm or after.
"""

import sys
from typing import Any

from torch import nn

from trimnorm.common.imports import when_imported
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.layers import FilteredBatchNorm2d
from trimnorm.layers.batch import FilteredBatchNorm
from trimnorm.surgery.conversion import convert
from trimnorm.surgery.kinds import is_norm_act

_SETTINGS = "threshold", "target_mean", "target_std", "variance_floor"


def enter_when_imported() -> None:
    when_imported("opacus.validators", _enter_in_opacus)
    when_imported("timm.layers.create_norm_act", _enter_in_timm)
    when_imported("captum.attr._core.lrp", _enter_in_captum)


def _enter_in_opacus() -> None:
    """Its validator passes any type that it does not know as private."""
    validator = sys.modules["opacus.validators"].ModuleValidator

    def fix(layer: Any, **options: Any) -> nn.Module:
        norm = validator.FIXERS[nn.BatchNorm2d](layer, **options)
        after = [layer.drop, layer.act] if is_norm_act(layer) else []
        if layer.activation is not None:
            row = ACTIVATIONS[layer.activation]
            after.insert(0, row.module())
        return nn.Sequential(norm, *after) if after else norm

    def enter(cls: type[FilteredBatchNorm]) -> None:
        validator.VALIDATORS.setdefault(cls, validator.VALIDATORS[nn.BatchNorm2d])
        validator.FIXERS.setdefault(cls, fix)

    FilteredBatchNorm._for_every_subclass(enter)


def _enter_in_timm() -> None:
    """For `norm_layer=FilteredBatchNorm2d`: timm looks up the norm-act layer by class name."""
    tables = sys.modules["timm.layers.create_norm_act"]

    def norm_act(*args: Any, **options: Any) -> nn.Module:
        settings = {name: options.pop(name) for name in _SETTINGS if name in options}
        return convert(tables.BatchNormAct2d(*args, **options), **settings)

    if hasattr(tables, "_NORM_TO_NORM_ACT_MAP"):  # an older timm has none, and refuses the layer
        tables._NORM_TO_NORM_ACT_MAP[FilteredBatchNorm2d.__name__.lower()] = norm_act
        tables._NORM_ACT_REQUIRES_ARG.add(norm_act)


def _enter_in_captum() -> None:
    """LRP has a rule for each type, and in eval mode ours is the stock layer."""
    rules = sys.modules["captum.attr._core.lrp"].SUPPORTED_LAYERS_WITH_RULES
    rules.setdefault(FilteredBatchNorm2d, rules[nn.BatchNorm2d])
