"""A model to look into, with the preprocessing that its weights were trained with."""

from pathlib import Path

import torch
from torch import nn

from trimnorm.common.state import random_state_kept
from trimnorm.common.user_code import is_reference
from trimnorm.datasets import DataInfo
from trimnorm.datasets.transforms import IMAGENET_SIZE, Preprocess, Preprocessing
from trimnorm.errors import UserError
from trimnorm.models import zoo
from trimnorm.models.building import check_model, named_model, user_model
from trimnorm.models.config import DEFAULT_WEIGHTS, ModelConfig
from trimnorm.models.detectors import DETECTORS
from trimnorm.models.weights import apply_weights, published_weights, read_weights, weights_file

_SMALL_IMAGE_MODELS = ("small-cnn", "lenet5", "resnet18-32", "vgg16-32")
_SMALL_SIZE = 32
_WHOLE_SMALL_IMAGE = Preprocessing(_SMALL_SIZE, _SMALL_SIZE, crop=False)


def load_pretrained(
    name: str, weights: str | None = None, base: Path = Path()
) -> tuple[nn.Module, Preprocess]:
    """Load a model in eval mode. Without `weights`, a published one downloads its default.

    `weights` is a file, a name, or "none" for random weights, which are the same every time.
    """
    if name in DETECTORS:
        raise UserError(f"{name} is not a classifier; in Python, pass it to trimnorm.inspect")
    published = not is_reference(name) and name not in _SMALL_IMAGE_MODELS
    if weights is None and published and "." not in name:
        weights = DEFAULT_WEIGHTS
    config = ModelConfig(name, weights=weights)
    check_model(config, base)
    weights = config.start_weights
    state = read_weights("weights", weights, name, base) if weights else {}
    with random_state_kept():
        torch.default_generator.manual_seed(0)
        if is_reference(name):
            model, preprocess = user_model(config, base, {})
        else:
            side = IMAGENET_SIZE if published else _SMALL_SIZE
            matrices = [tensor for tensor in state.values() if tensor.ndim > 1]
            classes = len(matrices[-1]) if matrices else 1000
            info = DataInfo("classification", classes, (3, side, side), 0, 0)
            model = named_model(config, info, base)
            preprocess = _published_preprocess(config, base) if published else _WHOLE_SMALL_IMAGE
    if weights:
        apply_weights(model, state, weights)
    return model.eval(), preprocess or Preprocessing()


def _published_preprocess(config: ModelConfig, base: Path) -> Preprocess:
    """That of the named weights; for a file or random ones, that of the model's default weights."""
    weights = config.start_weights
    if weights and weights_file("weights", weights, base) is None:
        source = published_weights("weights", weights, config.name)
    else:
        default = zoo.timm_name(config.name)
        source = default or published_weights("weights", DEFAULT_WEIGHTS, config.name)
    if not isinstance(source, str):
        return source.transforms()
    timm = zoo.import_timm()
    settings = timm.models.get_pretrained_cfg(source)
    if settings is None:
        return Preprocessing()
    data_config = timm.data.resolve_data_config(pretrained_cfg=settings.to_dict())
    return timm.data.create_transform(**data_config)
