"""Small images that stay on the device, as bytes, and are augmented a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.common.batches import Batch
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, DataInfo, Plan, balanced, sample_name
from trimnorm.datasets.deep_grey import Levels
from trimnorm.datasets.transforms import Preprocessing
from trimnorm.errors import UserError

_MAX_RESIZED_BYTES = 4 * 2**30


class LabelledImages(NamedTuple):
    """A whole split in memory."""

    pixels: np.ndarray  # uint8, (N, C, H, W)
    labels: np.ndarray

    def limited(self, limit: int | None) -> "LabelledImages":
        chosen = balanced(self.labels, limit)
        return LabelledImages(self.pixels[chosen], self.labels[chosen])


@dataclass(eq=False)
class ResidentSplit:
    """Images as bytes on the device, which become floats a batch at a time."""

    padded: Tensor  # with a black border of `shift` pixels
    labels: Tensor
    mean: Tensor
    std: Tensor
    shift: int = 0  # the largest random move along each axis
    flip: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, plan: Plan, seeds: np.ndarray | None) -> Iterator[Batch]:
        if not plan:
            return
        indices = np.concatenate(plan)
        draws = np.zeros_like(indices) if seeds is None else seeds[indices]
        span = 2 * self.shift + 1
        top, left, flipped = draws % span, draws // span % span, draws // span**2 % 2
        # One copy to the device for the whole epoch: no step waits for the host.
        table = torch.from_numpy(np.stack([indices, top, left, flipped])).to(self.labels.device)
        height, width = (side - 2 * self.shift for side in self.padded.shape[2:])
        windows = self.padded.unfold(2, height, 1).unfold(3, width, 1)
        for rows, tops, lefts, flips in table.split([len(batch) for batch in plan], dim=1):
            images = windows[rows, :, tops, lefts]
            if self.flip:
                images = torch.where(flips.bool().view(-1, 1, 1, 1), images.flip(3), images)
            # Not .contiguous(): it would leave grey images with strides that read as channels-last.
            images = images.to(torch.float32, memory_format=torch.contiguous_format)
            yield Batch(images.sub_(self.mean).div_(self.std), self.labels[rows])


def resident_data(
    train: LabelledImages,
    val: LabelledImages,
    classes: int,
    config: DataConfig,
    device: torch.device,
    levels: Levels | None = None,
) -> Data:
    """Put both splits on `device`, standardised by the training images' channel statistics."""
    rows = balanced(train.labels, config.train_limit)
    train = train.limited(config.train_limit)
    val = (train if config.validate_on_train else val).limited(config.val_limit)
    train_pixels, val_pixels = (_resized(split.pixels, config.image_size) for split in (train, val))

    # From a histogram, which needs no float copy of the whole set.
    channels, shades = train_pixels.unbind(1), torch.arange(256)
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in channels])
    shares = counts.double() / counts.sum(1, keepdim=True)
    mean = (shares * shades).sum(1, keepdim=True)
    std = (shares * (shades - mean) ** 2).sum(1, keepdim=True).sqrt().clamp(min=1)
    mean, std = (moment.float().unsqueeze(2).to(device) for moment in (mean, std))

    # CIFAR's recipe is 4 pixels of 32, and a flip. Grey sets may be digits, so never flip those.
    shape = tuple(train_pixels.shape[1:])
    grey = all(torch.equal(channels[0], other) for other in channels[1:])
    shift = min(shape[1:]) // (14 if grey else 8) * config.augment
    padded, flip = F.pad(train_pixels.to(device), [shift] * 4), config.augment and not grey
    labels = [torch.tensor(x.labels, dtype=torch.int64, device=device) for x in (train, val)]
    unit_mean, unit_std = (tuple(v / 255 for v in x.flatten().tolist()) for x in (mean, std))
    return Data(
        DataInfo("classification", classes, shape, len(train.labels), len(val.labels)),
        ResidentSplit(padded, labels[0], mean, std, shift, flip),
        ResidentSplit(val_pixels.to(device), labels[1], mean, std),
        config,
        Preprocessing(shape[1], shape[2], unit_mean, unit_std, crop=False, levels=levels),
        name_of=lambda index: sample_name(rows[index]),
    )


def _resized(pixels: np.ndarray, size: int | None) -> Tensor:
    images = torch.from_numpy(pixels)
    if size is None or images.shape[2:] == (size, size):
        return images.contiguous()
    needed = len(images) * images.shape[1] * size**2
    if needed > _MAX_RESIZED_BYTES:
        raise UserError(
            f"data.image_size = {size} would hold {needed / 2**30:.1f} GiB of images in memory, "
            f"over the limit of {_MAX_RESIZED_BYTES // 2**30}; lower it, or set data.train_limit"
        )
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True).contiguous()
