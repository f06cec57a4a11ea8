"""The samples of a batch: where they are in it, what they are called, and their thumbnails."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from trimnorm.inspection.measure.padding import MASK_NAMES
from trimnorm.inspection.record import Label

THUMBNAIL_SIDE = 80

Inputs = Tensor | Sequence[Tensor]  # a batch of samples, or a detector's list of images
Names = Iterable[object] | Tensor | np.ndarray  # an id or a label for each sample


@dataclass
class Sample:
    """What is kept of an input while some channel counts it among its top inputs."""

    index: int  # in the order seen
    id: str | None
    label: Label | None
    thumbnail: np.ndarray | None = None
    max_z: float = 0.0  # in any layer


def find_inputs(arguments: Iterable[object]) -> Inputs | None:
    """Pick the samples out of a model's arguments: the first tensor, or list of images.

    Masks are skipped. Vectors come last, since they tend to be labels, weights or time steps.
    """
    return min(_candidates(arguments), key=lambda x: getattr(x, "ndim", 0) == 1, default=None)


def _candidates(items: Iterable[object]) -> Iterator[Inputs]:
    for item in items:
        if isinstance(item, Tensor) and item.dim() and not item.is_nested:
            yield item.detach()
        elif isinstance(item, list | tuple):
            yield from [item] if item and all(map(_is_image, item)) else _candidates(item)
        elif isinstance(item, Mapping):
            yield from _candidates(value for key, value in item.items() if key not in MASK_NAMES)


def as_list(names: Names) -> list[object]:
    """Copy ids or labels into a list of Python's own types."""
    return names.tolist() if isinstance(names, Tensor | np.ndarray) else list(names)


def as_labels(candidate: object, size: int) -> list[Label] | None:
    """Return `candidate` as a whole number or a string for each of `size` samples, if it is so."""
    if isinstance(candidate, Tensor | np.ndarray):
        candidate = candidate.tolist() if candidate.shape == (size,) else None
    if not isinstance(candidate, list | tuple) or len(candidate) != size:
        return None
    if not all(isinstance(item, int | str | PathLike) for item in candidate):
        return None
    return [item if isinstance(item, int) else str(item) for item in candidate]


def file_names(batches: object) -> list[object] | None:
    """Return the paths behind a DataLoader that reads an ImageFolder in order, or else None."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", None)
    files = getattr(getattr(batches, "dataset", None), "samples", None)
    if not isinstance(sampler, torch.utils.data.SequentialSampler) or not isinstance(files, list):
        return None
    if not all(isinstance(file, tuple) and isinstance(file[0], str | PathLike) for file in files):
        return None
    return [file[0] for file in files]


def _is_image(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] in (1, 3) and x.numel() > 0


def thumbnails(inputs: Inputs, rows: list[int]) -> list[np.ndarray | None]:
    """Shrink some of the samples to (H, W, C) bytes, or give None for each if they are no images.

    Each is stretched to full contrast, since its scale is unknown.
    """
    if not rows or not _is_image(inputs[0]):
        return [None] * len(rows)
    if not isinstance(inputs, Tensor):  # each has its own size
        return [thumbnails(inputs[row][None], [0])[0] for row in rows]
    images = inputs[rows].detach().float()
    shrink = THUMBNAIL_SIDE / max(images.shape[2:])
    if shrink < 1:
        size = [max(1, round(side * shrink)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    images = images.nan_to_num(0, 0, 0)
    images -= images.amin((1, 2, 3), keepdim=True)
    images *= 255 / images.amax((1, 2, 3), keepdim=True)
    pixels = images.nan_to_num(0, 0, 0).byte().permute(0, 2, 3, 1).cpu().numpy()
    return [picture.copy() for picture in pixels]  # a view would keep the whole batch alive


def data_uri(thumbnail: np.ndarray) -> str:
    """Encode a thumbnail as a JPEG that a page can hold."""
    file = io.BytesIO()
    image = Image.fromarray(thumbnail[..., 0] if thumbnail.shape[2] == 1 else thumbnail)
    image.save(file, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
