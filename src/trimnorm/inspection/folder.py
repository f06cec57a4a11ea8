"""Inspect a model on a folder of images."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from trimnorm.datasets import ImageFile, read_image
from trimnorm.errors import UserError
from trimnorm.inspection.result import Inspection
from trimnorm.inspection.run import inspect


def inspect_folder(
    model: nn.Module,
    preprocess: Callable[[Image.Image], Tensor],
    files: Sequence[ImageFile],
    *,
    title: str,
    batch_size: int,
    limit: int | None,
    device: torch.device,
    progress: Callable[[Sequence[int]], Iterable[int]] = iter,
    **options: Any,
) -> Inspection:
    """Inputs are named by file and labelled by folder. `options` go to `inspect`."""
    files = list(files)
    # Files sort by class, and a batch of one class has other statistics than training's.
    random.Random(0).shuffle(files)
    files = files[:limit]

    def batches() -> Iterator[tuple[Tensor, list[str]]]:
        for start in progress(range(0, len(files), batch_size)):
            chosen = files[start : start + batch_size]
            images = [preprocess(read_image(file.path)) for file in chosen]
            for file, image in zip(chosen, images, strict=True):
                if not isinstance(image, Tensor):
                    raise UserError(
                        f"preprocessing gives a {type(image).__name__} for {file.name}; "
                        "make it return a tensor, as torchvision's to_tensor does"
                    )
                if image.shape != images[0].shape:
                    raise UserError(
                        f"preprocessing gives {tuple(image.shape)} for {file.name} but "
                        f"{tuple(images[0].shape)} for {chosen[0].name}; make it resize them, "
                        "or use --batch-size 1"
                    )
            yield torch.stack(images), [file.label or "." for file in chosen]

    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), None)

    def forward(model: nn.Module, batch: tuple[Tensor, list[str]]) -> None:
        images = batch[0]
        try:
            model(images.to(device, dtype if images.is_floating_point() else None))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise UserError(
                f"{title} fails on a batch of shape {tuple(images.shape)}: {error}\n"
                "Try another --batch-size, or give a module:function that returns "
                "(model, preprocess), with preprocessing that suits the model"
            ) from error

    ids = [file.name for file in files]
    found = inspect(model.to(device), batches(), forward=forward, ids=ids, **options)
    return Inspection({**found.to_dict(), "model": title})
