"""Register our layers with libraries that look a batch norm up by its exact type.

Each function here runs when its library is imported, whether before trimnorm or after.
"""

from types import ModuleType

from torch import nn
from wrapt import register_post_import_hook

from trimnorm.guards.samples import SampleGuard
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.layers import FilteredBatchNorm2d
from trimnorm.layers.batch import FilteredBatchNorm
from trimnorm.surgery.conversion import convert
from trimnorm.surgery.kinds import is_timm_norm_act


def register_on_import() -> None:
    """Arrange for each library to learn of our layers. This imports none of them."""
    register_post_import_hook(_register_with_opacus, "opacus.validators")
    register_post_import_hook(_register_with_timm, "timm.layers.create_norm_act")
    register_post_import_hook(_register_with_captum, "captum.attr._core.lrp")


def _register_with_opacus(validators: ModuleType) -> None:
    """Make Opacus reject our batch norms and sample guards, which it would accept as private."""
    validator = validators.ModuleValidator

    def fix(layer: FilteredBatchNorm, **options: object) -> nn.Module:
        ranks = (cls for cls in (nn.BatchNorm1d, nn.BatchNorm3d) if isinstance(layer, cls))
        stock = next(ranks, nn.BatchNorm2d)(layer.num_features, affine=layer.weight is not None)
        steps = [validator.FIXERS[type(stock)](stock, **options)]
        if layer.activation is not None:
            steps.append(ACTIVATIONS[layer.activation].module())
        if is_timm_norm_act(layer):
            steps += [layer.drop, layer.act]
        return nn.Sequential(*steps) if len(steps) > 1 else steps[0]

    def register(cls: type[nn.Module]) -> None:
        validator.VALIDATORS.setdefault(cls, validator.VALIDATORS[nn.BatchNorm2d])
        validator.FIXERS.setdefault(cls, fix)
        for subclass in cls.__subclasses__():
            register(subclass)

    register(FilteredBatchNorm)
    FilteredBatchNorm._subclass_callbacks.append(register)

    # Opacus consults its tables only for modules with parameters, and a guard has none.
    validate_layers, errors = validator.validate, validators.errors

    def validate(module: nn.Module, *, strict: bool = False) -> list[Exception]:
        found = validate_layers(module) + [
            errors.UnsupportableModuleError(
                f"the SampleGuard {name!r} learns from the samples without any noise, so the "
                "model is not private; put nn.Identity() in its place"
            )
            for name, submodule in module.named_modules()
            if isinstance(submodule, SampleGuard)
        ]
        if strict and found:
            raise errors.UnsupportedModuleError(found)
        return found

    validator.validate = staticmethod(validate)


def _register_with_timm(tables: ModuleType) -> None:
    """Support `norm_layer=FilteredBatchNorm2d`, for which timm looks up a norm with activation."""

    def norm_act(*args: object, **options: float) -> nn.Module:
        names = options.keys() & {"threshold", "target_mean", "target_std", "variance_floor"}
        settings: dict = {name: options.pop(name) for name in names}
        return convert(tables.BatchNormAct2d(*args, **options), **settings)

    # Without these tables, timm refuses the layer.
    if {"_NORM_TO_NORM_ACT_MAP", "_NORM_ACT_REQUIRES_ARG"} <= vars(tables).keys():
        tables._NORM_TO_NORM_ACT_MAP[FilteredBatchNorm2d.__name__.lower()] = norm_act
        tables._NORM_ACT_REQUIRES_ARG.add(norm_act)


def _register_with_captum(lrp: ModuleType) -> None:
    """Give our layer the stock layer's rule for LRP, since in eval mode they are the same."""
    rules = getattr(lrp, "SUPPORTED_LAYERS_WITH_RULES", {})  # without it, LRP asks for a rule
    if nn.BatchNorm2d in rules:
        rules.setdefault(FilteredBatchNorm2d, rules[nn.BatchNorm2d])
