"""From a Pillow image to a standardised tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from trimnorm.datasets.deep_grey import Levels

IMAGENET_SIZE = 224

Preprocess = Callable[[Image.Image], torch.Tensor]


@dataclass(frozen=True)
class Preprocessing:
    """How a validation image becomes an input. The defaults are ImageNet's usual recipe."""

    height: int = IMAGENET_SIZE
    width: int = IMAGENET_SIZE
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # one value for a grey input
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop: bool = True  # a square from the centre, 7/8 of the shorter side; or the whole image
    levels: Levels | None = None  # at which the training set's deep grey images were read

    def __call__(self, image: Image.Image) -> torch.Tensor:
        if not self.crop:
            return self.standardise(
                image.resize((self.width, self.height), Image.Resampling.BILINEAR)
            )
        # Imported on use: it takes a second or two, and the embedded data needs none of it.
        from torchvision.transforms.v2.functional import center_crop, resize

        enlarged = resize(image, [round(self.height * 8 / 7)])
        return self.standardise(center_crop(enlarged, [self.height, self.width]))

    def to_pixels(self, image: torch.Tensor) -> torch.Tensor:
        """Undo the standardisation, to values from 0 to 1."""
        mean, std = image.new_tensor([self.mean, self.std])[:, :, None, None]
        return image * std + mean

    def standardise(self, image: Image.Image) -> torch.Tensor:
        """Return the picture as a standardised tensor of its own size."""
        pixels = np.atleast_3d(np.array(image.convert("L" if len(self.mean) == 1 else "RGB")))
        channels_first = torch.from_numpy(pixels).permute(2, 0, 1)
        scaled = channels_first.to(torch.float32, memory_format=torch.contiguous_format) / 255
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return scaled.sub_(mean).div_(std)

    def augmenting(self) -> Preprocess:
        """Return ImageNet's augmentation: a crop of random size and shape, and a random flip."""
        from torchvision.transforms import v2

        crop = v2.RandomResizedCrop((self.height, self.width))
        return v2.Compose([crop, v2.RandomHorizontalFlip(), self.standardise])
