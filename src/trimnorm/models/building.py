"""From a [model] table to a network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from trimnorm.common.names import nearest
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets import DataInfo, TaskKind
from trimnorm.datasets.transforms import Preprocess
from trimnorm.errors import UserError
from trimnorm.models import classifiers, weights, zoo
from trimnorm.models.config import TIMM_PREFIX, ModelConfig
from trimnorm.models.detectors import DETECTORS, detector_options, mask_rcnn

Builder = Callable[[ModelConfig, classifiers.Shape, int], nn.Module]

# Each built-in classifier, with the keys that shape it.
CLASSIFIERS: dict[str, tuple[Builder, tuple[str, ...]]] = {
    "small-cnn": (classifiers.small_cnn, ("width", "head")),
    "lenet5": (classifiers.lenet5, ()),
    "resnet18": (classifiers.resnet18, ("width",)),
    "resnet18-32": (partial(classifiers.resnet18, small=True), ("width",)),
    "vgg16": (classifiers.vgg16, ("width",)),
    "vgg16-32": (partial(classifiers.vgg16, small=True), ("width",)),
}


def check_model(config: ModelConfig, base: Path, task: TaskKind | None = None) -> None:
    """Refuse wrong names, files and keys. Runs no user code and downloads nothing."""
    name = config.name
    if name in CLASSIFIERS:
        usable = ("loss", *CLASSIFIERS[name][1])
    elif name in DETECTORS:
        usable = ("backbone_weights", "args")
    elif is_reference(name) or name in zoo.torchvision_names() or zoo.timm_name(name):
        usable = ("loss", "args")
    else:
        known = [*CLASSIFIERS, *DETECTORS, *zoo.torchvision_names()]
        if zoo.has_timm():
            known += [TIMM_PREFIX + other for other in zoo.import_timm().list_models()]
        raise UserError(f'model.name "{name}" is not a known model{nearest(name, known)}')
    for key in ("width", "head", "backbone_weights", "loss", "args"):
        if key not in usable and getattr(config, key) != getattr(ModelConfig(), key):
            raise UserError(f"model.{key} does not apply to {name}; remove it")
    if config.start_weights and config.start_backbone_weights:
        raise UserError("model.weights would replace model.backbone_weights; keep one of the two")
    for key, value in config.args.items() if name in DETECTORS else ():
        if key not in detector_options():
            raise UserError(f"model.args.{key} is not known{nearest(key, detector_options())}")
        if not isinstance(value, int | float):
            raise UserError(f"model.args.{key} must be a number, got {value!r}")
    built_for = "detection" if name in DETECTORS else "classification"
    if task not in (None, built_for) and not is_reference(name):
        remedy = "it needs COCO data" if name in DETECTORS else 'COCO data needs "mask-rcnn"'
        raise UserError(f'model.name "{name}" does not suit {task} data; {remedy}')
    # Making a UserFunction checks that it can be found.
    if config.loss is not None:
        UserFunction("model.loss", config.loss, base)
    if is_reference(name):
        UserFunction("model.name", name, base)
    for key, given, owner in _weights(config):
        if weights.weights_file(key, given, base) is None:
            weights.published_weights(key, given, owner)
            if config.width != 1:
                raise UserError(f'"{given}" has width 1, but model.width is {config.width}')


def weights_files(config: ModelConfig, base: Path) -> list[Path]:
    """Return the files of weights that the model starts from."""
    files = (weights.weights_file(key, given, base) for key, given, _ in _weights(config))
    return [file for file in files if file]


def build_model(config: ModelConfig, info: DataInfo, base: Path) -> nn.Module:
    """Build the model on the CPU, with stock norms, initialised from torch's global generator."""
    check_model(config, base, info.task)
    if is_reference(config.name):
        offered = {"num_classes": info.classes, "in_channels": info.shape and info.shape[0]}
        model, _ = user_model(config, base, {k: v for k, v in offered.items() if v})
    else:
        model = named_model(config, info, base)
    if given := config.start_weights:
        state = weights.read_weights("model.weights", given, config.name, base)
        weights.apply_weights(model, weights.with_fitting_head(state, model), given)
    return model


def user_model(
    config: ModelConfig, base: Path, offered: dict[str, int]
) -> tuple[nn.Module, Preprocess | None]:
    """Call a user's function for the model, and for its preprocessing if it returns that too."""
    function = UserFunction("model.name", config.name, base)
    result = function.call(config.args, offered)
    model, preprocess = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module):
        raise UserError(f"{function.setting} returned a {type(model).__name__}, not an nn.Module")
    return model, preprocess


def named_model(config: ModelConfig, info: DataInfo, base: Path) -> nn.Module:
    """Build a built-in, torchvision or timm model, before `weights` are loaded."""
    name, shape = config.name, info.shape
    if info.classes is None:
        raise UserError(
            f"{name} needs the number of classes, which the data does not tell; give the Dataset "
            "integer labels and a list `classes`, or name your own model as module:function"
        )
    if name in DETECTORS:
        return mask_rcnn(config, shape[1] if shape else None, info.classes, base)
    if shape is None or len(shape) != 3:
        raise UserError(
            f"{name} takes images shaped (channels, height, width), but the data's inputs are "
            f"{shape or 'not tensors'}; name your own model as module:function"
        )
    if name in CLASSIFIERS:
        return CLASSIFIERS[name][0](config, shape, info.classes)
    model = zoo.zoo_classifier(config, info.classes)
    if config.args.get("in_chans") == shape[0]:  # timm has built it for these channels
        return model
    return classifiers.accept_grey(model, shape)


def _weights(config: ModelConfig) -> list[tuple[str, str, str]]:
    """The key, the value and the architecture of each set of weights to load."""
    if given := config.start_backbone_weights:
        return [("model.backbone_weights", given, DETECTORS[config.name].backbone)]
    return [("model.weights", config.start_weights, config.name)] if config.start_weights else []
