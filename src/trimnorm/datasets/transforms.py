"""The usual ImageNet recipes, from a Pillow image to a standardised tensor.

torchvision is imported on use: it takes a second or two, and the embedded data needs none of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_SIZE = 224

Preprocess = Callable[[Image.Image], torch.Tensor]


def random_crop(size: int) -> Preprocess:
    from torchvision.transforms import v2

    return _standardised(v2.RandomResizedCrop(size), v2.RandomHorizontalFlip())


def centre_crop(size: int = IMAGENET_SIZE) -> Preprocess:
    from torchvision.transforms import v2

    return _standardised(v2.Resize(round(size * 256 / 224)), v2.CenterCrop(size))


def _standardised(*steps: Any) -> Preprocess:
    from torchvision.transforms import v2

    to_float = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*steps, *to_float, v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
