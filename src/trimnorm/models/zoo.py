"""torchvision's and timm's classifiers, by name. Both libraries are imported on use."""

import importlib.util
from types import ModuleType

from torch import nn

from trimnorm.errors import UserError
from trimnorm.models.config import TIMM_PREFIX, ModelConfig

# In training these two return extra outputs, unless told not to.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def torchvision_names() -> list[str]:
    """Return the names of torchvision's classifiers."""
    from torchvision import models

    return models.list_models(module=models)


def has_timm() -> bool:
    """Whether timm is installed."""
    return importlib.util.find_spec("timm") is not None


def import_timm() -> ModuleType:
    """Return the module, or ask the user to install it."""
    if not has_timm():
        raise UserError("timm's models and weights need timm; install trimnorm[timm]")
    import timm

    return timm


def timm_name(name: str) -> str | None:
    """Return timm's own name for the model, or None. torchvision has first claim on a bare name."""
    if not name.startswith(TIMM_PREFIX) and (name in torchvision_names() or not has_timm()):
        return None
    bare = name.removeprefix(TIMM_PREFIX)
    return bare if import_timm().is_model(bare) else None


def zoo_classifier(config: ModelConfig, classes: int) -> nn.Module:
    """Build a torchvision or timm classifier with random weights."""
    from torchvision.models import get_model

    name, args = config.name, config.args
    options = {"num_classes": classes} | args
    if name in _WITH_AUXILIARY_HEADS:
        # Their published weights were trained on inputs in [-1, 1].
        rescale = config.start_weights is not None
        options = {"aux_logits": False, "init_weights": True, "transform_input": rescale} | options
    try:
        if bare := timm_name(name):
            return import_timm().create_model(bare, **options)
        return get_model(name, **options)
    except TypeError as error:
        raise UserError(f"{name} does not take the model.args {args}: {error}") from error
