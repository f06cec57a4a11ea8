"""Inputs to look at, each with a name: image files, an array, or a study's data."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trimnorm.datasets.batches import Batch, Data, sample_name
from trimnorm.datasets.deep_grey import measure_levels
from trimnorm.datasets.images import ImageFile, list_images, read_image
from trimnorm.datasets.transforms import Preprocess, Preprocessing
from trimnorm.errors import UserError


class Named(NamedTuple):
    inputs: Any
    labels: Any  # or None
    ids: list[str]


class Feed(NamedTuple):
    """How a model wants its inputs."""

    batch_size: int
    limit: int | None = None
    preprocess: Preprocess | None = None
    takes_integers: bool = False

    def plan(self, count: int) -> list[list[int]]:
        """Data often sorts by class, and a batch of one class has statistics of its own."""
        rows = list(range(count))
        random.Random(0).shuffle(rows)
        rows = rows[: self.limit]
        return [rows[at : at + self.batch_size] for at in range(0, len(rows), self.batch_size)]


class Examples(NamedTuple):
    batches: Callable[[Feed], Iterator[Named]]  # the same at every call
    size: int | None
    classes: Sequence[str] = ()  # the labels, where they are names
    held_out: "Examples | None" = None  # a validation set


def from_path(path: Path) -> Examples:
    if path.is_dir():
        files = list_images(path)
        classes = sorted({file.label or "." for file in files})
        return Examples(partial(_image_batches, files), len(files), classes)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, TokenError) as error:
        raise UserError(
            f"cannot read {path} as an array of numbers ({error}); "
            "give a .npy file that numpy.save wrote, a folder of images, or module:function"
        ) from error
    return from_array(array, str(path))


def from_study(data: Data, seed: int) -> Examples:
    """A study's data, with the faults that `seed` plants."""

    def examples(
        count: int, read: Callable[[list[np.ndarray]], Iterator[Batch]], name: Callable[[int], str]
    ) -> Examples:
        def batches(feed: Feed) -> Iterator[Named]:
            plan = feed.plan(count)
            for rows, batch in zip(plan, read(list(map(np.array, plan))), strict=True):
                yield Named(*batch, list(map(name, rows)))

        return Examples(batches, count)

    train = examples(len(data.train), partial(data.with_faults, seed=seed), data.name_of)
    val = examples(len(data.val), lambda plan: data.val.batches(plan, None), str)
    return train._replace(held_out=val)


def _image_batches(files: Sequence[ImageFile], feed: Feed) -> Iterator[Named]:
    plan = [[files[row] for row in rows] for rows in feed.plan(len(files))]
    # A trial's preprocessing has the scale that its model was trained at.
    levels = feed.preprocess.levels if isinstance(feed.preprocess, Preprocessing) else None
    levels = levels or measure_levels(file.path for chosen in plan for file in chosen)
    for chosen in plan:
        ids = [file.name for file in chosen]
        images = stacked_pictures((read_image(file.path, levels) for file in chosen), ids, feed)
        yield Named(images, [file.label or "." for file in chosen], ids)


def stacked_pictures(pictures: Iterable[Image.Image], ids: list[str], feed: Feed) -> Tensor:
    if feed.preprocess is None:
        raise UserError(
            "this trial does not say how to prepare an image, as it ran on detection or your own "
            "data; leave out --data to use that data, or give tensors by --data module:function"
        )
    images = [feed.preprocess(picture) for picture in pictures]
    for name, image in zip(ids, images, strict=True):
        if not isinstance(image, Tensor):
            raise UserError(
                f"preprocessing gives a {type(image).__name__} for {name}; "
                "make it return a tensor, as torchvision's to_tensor does"
            )
        if image.shape != images[0].shape:
            raise UserError(
                f"preprocessing gives {tuple(image.shape)} for {name} but "
                f"{tuple(images[0].shape)} for {ids[0]}; make it resize them, or use --batch-size 1"
            )
    return torch.stack(images)


def from_array(array: np.ndarray, source: str) -> Examples:
    if array.dtype.kind not in "biuf" or array.ndim < 2 or not array.size:
        raise UserError(
            f"{source} holds {array.dtype} of shape {array.shape}; expected real numbers, "
            "with one input in each row, as in (1000, 8) or (1000, 3, 32, 32)"
        )
    return Examples(partial(_array_batches, array), len(array))


def _array_batches(array: np.ndarray, feed: Feed) -> Iterator[Named]:
    pictures = _as_pictures(array) if feed.preprocess and not feed.takes_integers else None
    dtype = np.int64 if feed.takes_integers and array.dtype.kind != "f" else np.float64
    for rows in feed.plan(len(array)):
        ids = list(map(sample_name, rows))
        if pictures is None:
            inputs = torch.from_numpy(np.ascontiguousarray(array[rows], dtype))
        else:
            inputs = stacked_pictures(
                (Image.fromarray(pictures[r]).convert("RGB") for r in rows), ids, feed
            )
        yield Named(inputs, None, ids)


def _as_pictures(array: np.ndarray) -> np.ndarray | None:
    """Bytes as (N, H, W) or (N, H, W, 3), wherever their channels lie."""
    if array.dtype != np.uint8 or array.ndim not in (3, 4):
        return None
    if array.ndim == 3:
        return array
    last = array if array.shape[3] in (1, 3) else np.moveaxis(array, 1, 3)
    return {1: last[..., 0], 3: last}.get(last.shape[3])
