"""Inspect a model on a folder of images."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from trimnorm.common.devices import choose_device
from trimnorm.datasets import ImageFile, Preprocessing, list_images, read_image
from trimnorm.datasets.deep_grey import measure_levels
from trimnorm.datasets.transforms import Preprocess
from trimnorm.errors import UserError
from trimnorm.inspection.record import Record
from trimnorm.inspection.result import Inspection, checked_destination
from trimnorm.inspection.run import inspect

Batch = tuple[Tensor, list[str]]  # images, and their folders


def report_on_folder(
    load_model: Callable[[], tuple[nn.Module, Preprocess]],
    folder: Path,
    destinations: Sequence[Path],
    *,
    title: str,
    batch_size: int,
    limit: int | None,
    device_name: str,
    **options: Any,
) -> None:
    """Print the summary and write the files. `options` go to `inspect`."""
    destinations = [checked_destination(path) for path in destinations]
    files = list(list_images(folder))  # before the model, which may be a download
    # Files sort by class, and a batch of one class has other statistics than training's.
    random.Random(0).shuffle(files)
    files = files[:limit]
    model, preprocess = load_model()
    device = choose_device(device_name)
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), None)

    def forward(model: nn.Module, batch: Batch) -> None:
        images = batch[0]
        try:
            model(images.to(device, dtype if images.is_floating_point() else None))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise UserError(
                f"{title} fails on a batch of shape {tuple(images.shape)}: {error}\n"
                "Try another --batch-size, or give a module:function that returns "
                "(model, preprocess), with preprocessing that suits the model"
            ) from error

    batches, ids = _batches(files, preprocess, batch_size), [file.name for file in files]
    found = inspect(model.to(device), batches, forward=forward, ids=ids, **options)
    found = Inspection(cast(Record, {**found.to_dict(), "model": title}))
    print(found, end="\n\n", flush=True)
    for path in destinations:
        found.save(path)
        print(f"Wrote {path}")


def _batches(files: Sequence[ImageFile], preprocess: Preprocess, size: int) -> Iterator[Batch]:
    # A trial's preprocessing has the scale that its model was trained at.
    trained_at = preprocess.levels if isinstance(preprocess, Preprocessing) else None
    levels = trained_at or measure_levels(file.path for file in files)
    console = Console(stderr=True)
    starts, quiet = range(0, len(files), size), not console.is_terminal
    for start in track(starts, "Inspecting", console=console, transient=True, disable=quiet):
        chosen = files[start : start + size]
        images = [preprocess(read_image(file.path, levels)) for file in chosen]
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
