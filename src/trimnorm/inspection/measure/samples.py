"""The inputs of a batch: how many there are, what they are called, and what they look like."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.inspection.measure.masks import MASK_NAMES
from trimnorm.inspection.record import Label

THUMBNAIL_SIDE = 80

Inputs = Tensor | Sequence[Tensor]  # a batch, or a detector's list of images


@dataclass(eq=False)
class Sample:
    """One input. It lives for as long as some channel counts it among its top inputs."""

    index: int
    id: str | None = None
    label: Label | None = None
    thumbnail: np.ndarray | None = None
    peak: float = 0.0  # its largest |z| anywhere


def inputs_of(candidates: Iterable[Any]) -> Inputs | None:
    """The first tensor among nested values, or a detector's list of images.

    Vectors come last, since they tend to be labels, weights or time steps.
    """
    return min(_batched(candidates), key=lambda x: getattr(x, "ndim", None) == 1, default=None)


def _batched(candidates: Iterable[Any]) -> Iterator[Inputs]:
    for item in candidates:
        if isinstance(item, Tensor) and item.dim() and not item.is_nested:
            yield item.detach()
        elif isinstance(item, list | tuple) and item and all(map(_is_image, item)):
            yield item
        elif isinstance(item, list | tuple):
            yield from _batched(item)
        elif isinstance(item, Mapping):
            yield from _batched(value for key, value in item.items() if key not in MASK_NAMES)


def listed_ids(ids: Iterable[Any]) -> list[Any]:
    return ids.tolist() if isinstance(ids, Tensor | np.ndarray) else list(ids)


def labels_of(candidate: Any, size: int) -> list[Label] | None:
    """`candidate` as one whole number or string per input, if that is what it is."""
    if isinstance(candidate, Tensor | np.ndarray):
        candidate = candidate.tolist() if candidate.shape == (size,) else None
    if not isinstance(candidate, list | tuple) or len(candidate) != size:
        return None
    if not all(isinstance(item, int | str | PathLike) for item in candidate):
        return None
    return [item if isinstance(item, int) else str(item) for item in candidate]


def file_names(batches: Any) -> list[str] | None:
    """The files behind a DataLoader that reads an ImageFolder in order."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", None)
    files = getattr(getattr(batches, "dataset", None), "samples", None)
    if not isinstance(sampler, torch.utils.data.SequentialSampler) or not isinstance(files, list):
        return None
    if not all(isinstance(file, tuple) and isinstance(file[0], str | PathLike) for file in files):
        return None
    return [str(file[0]) for file in files]


def make_samples(
    first: int, size: int, labels: Sequence[Label] | None, ids: Sequence[Any] | None
) -> np.ndarray:
    if ids is not None and len(ids) != size:
        raise UserError(
            f"ids has {first + len(ids)} entries, but there are at least {first + size} inputs; "
            "give one id per input, in the order of the batches"
        )
    samples = np.empty(size, object)
    samples[:] = [
        Sample(first + row, None if ids is None else str(ids[row]), labels[row] if labels else None)
        for row in range(size)
    ]
    return samples


def _is_image(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] in (1, 3) and x.numel() > 0


def thumbnails(inputs: Inputs, rows: list[int]) -> list[np.ndarray | None]:
    """Small (H, W, C) pictures, each stretched to full contrast since its scale is unknown."""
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


def data_uri(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(
        file, "JPEG", quality=80
    )
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
