"""The faults that a study plants in its training inputs, one sample at a time."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.transforms import Preprocessing

SENTINEL = -9999.0  # a common mark for a missing reading

Unscale = Callable[[Tensor], Tensor]  # from an input to what it was before its preprocessing


def corrupted(sample: Tensor, config: DataConfig, place: float, unscale: Unscale) -> Tensor:
    """`place`, from 0 up to 1, picks the value for a fault that hits only one."""
    if config.corrupt_kind == "scaled":
        return sample * config.corrupt_scale
    if config.corrupt_kind == "unscaled":
        return unscale(sample)
    values = sample.flatten().clone()
    values[int(place * len(values))] = SENTINEL if config.corrupt_kind == "sentinel" else math.nan
    return values.view(sample.shape)


def as_bytes(preprocessing: Preprocessing | None, image: Tensor) -> Tensor:
    """Pixels from 0 to 255. Without a preprocessing they are taken to run from 0 to 1."""
    if preprocessing is not None:
        mean, std = image.new_tensor([preprocessing.mean, preprocessing.std])[:, :, None, None]
        image = image * std + mean
    return image * 255


class InputRange:
    """The lowest and the highest value of each channel, or of each column of a table."""

    def __init__(self, samples: Iterable[Tensor]) -> None:
        self.low, self.high = torch.tensor(math.inf), torch.tensor(-math.inf)
        for sample in samples:
            values = _by_channel(sample)
            low = values.nan_to_num(math.inf).amin(1, keepdim=True)  # a NaN has no say
            high = values.nan_to_num(-math.inf).amax(1, keepdim=True)
            self.low, self.high = low.minimum(self.low), high.maximum(self.high)

    def clipped(self, sample: Tensor) -> Tensor:
        return _by_channel(sample).clamp(self.low, self.high).view(sample.shape)


def _by_channel(sample: Tensor) -> Tensor:
    return sample.reshape(len(sample) if sample.dim() else 1, -1)
