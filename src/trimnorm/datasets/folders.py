"""Image folders in the ILSVRC2012 layout: train/CLASS/... beside val/CLASS/... or test/CLASS/..."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from trimnorm.common.batches import Batch
from trimnorm.common.names import composed, nearest
from trimnorm.datasets import images
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, DataInfo, Source, balanced
from trimnorm.datasets.deep_grey import Levels, measure_levels
from trimnorm.datasets.images import read_image, walk_files, walk_images
from trimnorm.datasets.resident import LabelledImages, resident_data
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.datasets.transforms import IMAGENET_SIZE, Preprocess, Preprocessing
from trimnorm.errors import UserError

VAL_NAMES = ("val", "valid", "validation", "test")
_MAX_RESIDENT_SIDE = 64
_MAX_RESIDENT_BYTES = 2 * 2**30
_IMAGES_MEASURED = 32


def subfolders(folder: Path) -> dict[str, Path]:
    """Return the folders within `folder`, by their lower-case names."""
    return {entry.name.lower(): entry for entry in sorted(folder.glob("*")) if entry.is_dir()}


@dataclass(frozen=True)
class _Listing:
    """Arrays, not lists: a forked worker would copy every Python object that it touches."""

    folder: Path
    names: np.ndarray
    labels: np.ndarray

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def path(self, index: int) -> Path:
        return self.folder / self.name(index)

    def paths(self) -> Iterator[Path]:
        return map(self.path, range(len(self.names)))

    def limited(self, limit: int | None) -> "_Listing":
        chosen = balanced(self.labels, limit)
        return _Listing(self.folder, self.names[chosen], self.labels[chosen])

    def read_all(self, size: tuple[int, int], levels: Levels | None) -> LabelledImages:
        pixels = np.empty((len(self.names), size[1], size[0], 3), np.uint8)
        for index, path in enumerate(self.paths()):
            pixels[index] = np.asarray(read_image(path, levels).resize(size))
        return LabelledImages(pixels.transpose(0, 3, 1, 2), self.labels)


@dataclass(frozen=True)
class _FolderSamples:
    listing: _Listing
    preprocess: Preprocess
    levels: Levels | None

    def __len__(self) -> int:
        return len(self.listing.names)

    def __getitem__(self, index: int) -> Batch:
        image = read_image(self.listing.path(index), self.levels)
        return Batch(self.preprocess(image), int(self.listing.labels[index]))


class ImageFolders(Source):
    """Small images are loaded whole, and larger ones are streamed."""

    def __init__(self, root: Path, config: DataConfig) -> None:
        self.config, validate_on_train = config, config.validate_on_train
        present = subfolders(root)
        self.train = _first_with_classes([present["train"]])
        val_folders = [present[name] for name in VAL_NAMES if name in present]
        if not val_folders and not validate_on_train:
            raise UserError(f"{root} has train/, but neither val/ nor test/; add one")
        self.val = self.train if validate_on_train else _first_with_classes(val_folders)
        self.classes = _class_names(self.train)
        for name in _class_names(self.val):
            if name not in self.classes:
                raise UserError(
                    f'{self.val} has the class "{name}", which {self.train} lacks'
                    f"{nearest(name, self.classes)}"
                )

    def files(self) -> list[tuple[Path, list[str]]]:
        folders = self.train, self.val
        return [(each, [name for name in walk_images(each) if "/" in name]) for each in folders]

    def load(self, device: torch.device) -> Data:
        config = self.config
        train = self._list(self.train).limited(config.train_limit)
        val = train if config.validate_on_train else self._list(self.val)
        val = val.limited(config.val_limit)
        levels = measure_levels(chain(train.paths(), val.paths()))
        # The median, since among photos of all sizes the commonest may be a stray thumbnail's.
        measured = range(0, len(train.names), math.ceil(len(train.names) / _IMAGES_MEASURED))
        shapes = sorted((read_image(train.path(index)).size for index in measured), key=sum)
        width, height = shapes[len(shapes) // 2]
        small = max(width, height) <= _MAX_RESIDENT_SIDE
        side = config.image_size or (max(width, height) if small else IMAGENET_SIZE)
        held_bytes = 3 * max(side, width, height) ** 2 * (len(train.names) + len(val.names))
        if small and held_bytes <= _MAX_RESIDENT_BYTES:
            splits = train.read_all((width, height), levels), val.read_all((width, height), levels)
            data = resident_data(*splits, len(self.classes), config, device, levels)
            return replace(data, name_of=train.name)

        centre_crop = Preprocessing(side, side, levels=levels)
        train_crop = centre_crop.augmenting() if config.augment else centre_crop
        sizes = len(train.names), len(val.names)
        return Data(
            DataInfo("classification", len(self.classes), (3, side, side), *sizes),
            StreamedSplit(_FolderSamples(train, train_crop, levels), device, config.workers),
            StreamedSplit(_FolderSamples(val, centre_crop, levels), device, config.workers),
            config,
            centre_crop,
            name_of=train.name,
        )

    def _list(self, folder: Path) -> _Listing:
        names = [name for name in images.list_images(folder) if "/" in name]
        label_of = {name: label for label, name in enumerate(self.classes)}
        labels = np.array([label_of[composed(name.partition("/")[0])] for name in names])
        return _Listing(folder, np.array([os.fsencode(name) for name in names]), labels)


def _class_names(folder: Path) -> list[str]:
    """The sorted names of the subfolders that hold an image. None may vanish for its format."""
    names = []
    for path in (Path(entry) for entry in images.visible_entries(folder) if entry.is_dir()):
        if any(walk_images(path)):
            names.append(composed(path.name))
        elif unread := images.describe_unread(path, list(walk_files(path))):
            raise UserError(f"{unread}, or remove that class")
    return list(dict.fromkeys(names))


def _first_with_classes(folders: list[Path]) -> Path:
    for folder in folders:
        if _class_names(folder):
            return folder
    raise UserError(
        f"{folders[0]} has no class folders with images; "
        f"put each image in a folder named after its class, as in {folders[0].name}/cat/1.jpg"
    )
