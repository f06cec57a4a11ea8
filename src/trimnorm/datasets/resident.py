"""Small images that stay on the device, as bytes, and are augmented a batch at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.common.batches import Batch
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, DataInfo, Plan, sample_name
from trimnorm.datasets.deep_grey import Levels
from trimnorm.datasets.subsets import balanced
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


class Augmentation(NamedTuple):
    """The random changes to a training image."""

    shift: int = 0  # the largest move along each axis, in pixels; black fills the gap
    flip: bool = False


class ResidentSplit:
    """Images as bytes on the device, which become floats a batch at a time."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, mean: Tensor, std: Tensor, augmentation: Augmentation
    ) -> None:
        self.shape = tuple(pixels.shape[1:])
        self.padded = F.pad(pixels, [augmentation.shift] * 4)
        self.labels = labels
        self.mean, self.std = mean, std
        self.augmentation = augmentation

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, plan: Plan, seeds: np.ndarray | None) -> Iterator[Batch]:
        if not plan:
            return
        indices = np.concatenate(plan)
        draws = np.zeros_like(indices) if seeds is None else seeds[indices]
        span = 2 * self.augmentation.shift + 1
        top, left, flipped = draws % span, draws // span % span, draws // span**2 % 2
        # One copy to the device for the whole epoch: no step waits for the host.
        table = torch.from_numpy(np.stack([indices, top, left, flipped])).to(self.labels.device)
        windows = self.padded.unfold(2, self.shape[1], 1).unfold(3, self.shape[2], 1)
        for rows, tops, lefts, flips in table.split([len(batch) for batch in plan], dim=1):
            images = windows[rows, :, tops, lefts]
            if self.augmentation.flip:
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
    mean, std = (moment.to(device) for moment in _channel_moments(train_pixels))

    def on_device(pixels: Tensor, labels: np.ndarray, augmentation: Augmentation) -> ResidentSplit:
        targets = torch.tensor(labels, dtype=torch.int64, device=device)
        return ResidentSplit(pixels.to(device), targets, mean, std, augmentation)

    shape = tuple(train_pixels.shape[1:])
    augmentation = _standard_augmentation(train_pixels) if config.augment else Augmentation()
    unit_mean, unit_std = (tuple(v / 255 for v in x.flatten().tolist()) for x in (mean, std))
    return Data(
        DataInfo("classification", classes, shape, len(train.labels), len(val.labels)),
        on_device(train_pixels, train.labels, augmentation),
        on_device(val_pixels, val.labels, Augmentation()),
        config,
        Preprocessing(shape[1], shape[2], unit_mean, unit_std, crop=False, levels=levels),
        name_of=lambda index: sample_name(rows[index]),
    )


def _standard_augmentation(pixels: Tensor) -> Augmentation:
    """CIFAR's recipe (4 pixels of 32, and a flip). Grey sets may be digits, so never flip those."""
    first, *others = pixels.unbind(1)  # grey image files arrive as three equal channels
    grey, side = all(torch.equal(first, other) for other in others), min(pixels.shape[2:])
    return Augmentation(side // 14) if grey else Augmentation(side // 8, flip=True)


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


def _channel_moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and deviation, shaped (C, 1, 1). A histogram needs no float copy of the whole set."""
    counts = torch.stack(
        [channel.flatten().bincount(minlength=256) for channel in pixels.unbind(1)]
    )
    shares = counts.double() / counts.sum(1, keepdim=True)
    levels = torch.arange(256)
    mean = (shares * levels).sum(1, keepdim=True)
    std = (shares * (levels - mean) ** 2).sum(1, keepdim=True).sqrt().clamp(min=1)
    return mean.float().unsqueeze(2), std.float().unsqueeze(2)
