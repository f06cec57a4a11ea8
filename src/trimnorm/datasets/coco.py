"""COCO images with their boxes and masks, in the form that torchvision's detectors take."""

import importlib.util
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from PIL.Image import Transpose

from trimnorm.common.batches import Batch
from trimnorm.common.names import as_on_disk
from trimnorm.datasets.coco_objects import CocoImage, decode_mask, is_target
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, DataInfo, Source, scattered
from trimnorm.datasets.deep_grey import Levels, measure_levels
from trimnorm.datasets.folders import VAL_NAMES
from trimnorm.datasets.images import find_turn, read_with_turn, walk_images
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.errors import UserError

# Every other turn undoes itself.
_UNDO = {Transpose.ROTATE_90: Transpose.ROTATE_270, Transpose.ROTATE_270: Transpose.ROTATE_90}
_BESIDE_IMAGES = "_annotations.coco.json"


@dataclass(frozen=True)
class CocoSamples:
    """Whole images in [0, 1]; the detector resizes them. Label 0 is the background."""

    folder: Path
    images: list[CocoImage]
    label_of: dict[int, int]
    flip: bool
    levels: Levels | None
    orientation: str | None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Batch:
        entry = self.images[index]
        width, height = entry.width, entry.height
        picture = self.picture(entry)
        image = torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous() / 255
        objects = [item for item in entry.objects if is_target(item, width, height)]
        boxes = torch.tensor([item["bbox"] for item in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
        masks = torch.zeros(len(objects), height, width, dtype=torch.uint8)
        for mask, item in zip(masks, objects, strict=True):
            mask.copy_(torch.from_numpy(decode_mask(item["segmentation"], width, height)))
        if self.flip and torch.rand(()) < 0.5:
            image, masks = image.flip(2), masks.flip(2)
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        labels = torch.tensor([self.label_of[item["category_id"]] for item in objects]).long()
        target = {"boxes": boxes, "labels": labels, "masks": masks, "image_id": torch.tensor(index)}
        return Batch(image, target)

    def picture(self, entry: CocoImage) -> Image.Image:
        """Read an image the way round that it was annotated.

        Some labelling tools show a photo upright, by its orientation tag, and others as its pixels
        are stored. Where the annotated size fits both, only `data.orientation` can tell.
        """
        path = self.folder / entry.file_name
        upright, turn = read_with_turn(path, self.levels)
        views = {"upright": upright}
        if turn is not None:
            views["stored"] = upright.transpose(_UNDO.get(turn, turn))
        fitting = [view for view in views.values() if view.size == (entry.width, entry.height)]
        if not fitting:
            raise UserError(
                f"{path} is {upright.width} × {upright.height}, but was annotated at "
                f"{entry.width} × {entry.height}; use the original image"
            )
        if len(fitting) == 1:
            return fitting[0]
        if self.orientation is None:
            raise UserError(
                f"{path} has a tag that turns or mirrors it, and its annotations may lie on either "
                'view; set data.orientation = "upright" if your labelling tool showed it as a '
                'photo viewer does, or "stored" if it ignored the tag'
            )
        return views[self.orientation]

    def ground_truth(self) -> dict[str, object]:
        """Return these images as a COCO file, with the image ids and labels of the samples."""
        annotations = [
            {**item, "image_id": index, "category_id": self.label_of[item["category_id"]]}
            for index, entry in enumerate(self.images)
            for item in entry.objects
        ]
        return {
            "info": {},
            "categories": [{"id": label} for label in self.label_of.values()],
            "images": [
                {"id": index, "width": entry.width, "height": entry.height}
                for index, entry in enumerate(self.images)
            ],
            # From 1: pycocotools scores a match with annotation 0 as a miss.
            "annotations": [item | {"id": number} for number, item in enumerate(annotations, 1)],
        }


def _as_lists(samples: Sequence[Batch]) -> Batch:
    return Batch([sample.inputs for sample in samples], [sample.targets for sample in samples])


def find_annotations(root: Path, split: str) -> list[Path]:
    """Return a split's files, in COCO's own layout, or in the one that labelling tools export."""
    own_layout = sorted(root.glob(f"annotations/instances_{split}*.[jJ][sS][oO][nN]"))
    return own_layout or list(root.glob(f"{split}/{_BESIDE_IMAGES}"))


class _SplitFiles(NamedTuple):
    annotations: Path
    images: Path


def _with_images(annotations: Path) -> _SplitFiles:
    if annotations.name == _BESIDE_IMAGES:
        return _SplitFiles(annotations, annotations.parent)
    root, split = annotations.parent.parent, annotations.stem.removeprefix("instances_")
    for folder in (root / split, root / "images" / split):
        if folder.is_dir():
            return _SplitFiles(annotations, folder)
    raise UserError(f"the images of {annotations} should be in {root / split}, which is missing")


class CocoFolder(Source):
    """A training and a validation instances file, each with its folder of images."""

    def __init__(self, annotations: Path, config: DataConfig) -> None:
        if importlib.util.find_spec("pycocotools") is None:
            raise UserError("COCO data needs pycocotools; install trimnorm[detection]")
        self.config = config
        self.train = self.val = _with_images(annotations)
        if not config.validate_on_train:
            root, year = annotations.parent.parent, annotations.stem.partition("train")[2]
            found = [file for name in VAL_NAMES for file in find_annotations(root, name + year)]
            if not found:
                raise UserError(
                    f"{root} has training annotations, but no annotations/instances_val{year}.json"
                )
            self.val = _with_images(found[0])

    def files(self) -> list[tuple[Path, list[str]]]:
        splits = self.train, self.val
        images = [(split.images, list(walk_images(split.images))) for split in splits]
        return images + [(split.annotations.parent, [split.annotations.name]) for split in splits]

    def load(self, device: torch.device) -> Data:
        from trimnorm.datasets.coco_file import read_coco  # on use, since it loads pydantic

        config = self.config
        images, categories = read_coco(self.train.annotations)
        train = _limited(
            [each for each in images if each.has_targets], config.train_limit, self.train
        )
        val, val_categories = (
            (train, {}) if config.validate_on_train else read_coco(self.val.annotations)
        )
        for key, name in val_categories.items():
            if categories.get(key) != name:
                raise UserError(
                    f'category {key} is "{name}" in {self.val.annotations}, but not in '
                    f"{self.train.annotations.name}; number the categories alike in both"
                )
        val = _limited(val, config.val_limit, self.val)
        label_of = {key: label for label, key in enumerate(sorted(categories), 1)}
        parts = (self.train.images, train, config.augment), (self.val.images, val, False)
        levels = measure_levels(
            folder / each.file_name for folder, part, _ in parts for each in part
        )

        splits = []
        for folder, part, flip in parts:
            samples = CocoSamples(folder, part, label_of, flip, levels, config.orientation)
            # Tagged photos are checked now, and not hours into training. Only headers are read.
            for entry in part if config.orientation is None else ():
                turn = None
                with suppress(Exception), Image.open(folder / entry.file_name) as image:
                    if image.format != "PNG" or "exif" in image.info:  # or Pillow decodes it
                        turn = find_turn(image)
                if turn is not None:
                    samples.picture(entry)
            splits.append(StreamedSplit(samples, device, config.workers, _as_lists))
        shape = (3, config.image_size, config.image_size) if config.image_size else None
        info = DataInfo("detection", len(label_of) + 1, shape, len(train), len(val))
        return Data(info, splits[0], splits[1], config, name_of=lambda i: train[i].file_name)


def _limited(images: list[CocoImage], limit: int | None, files: _SplitFiles) -> list[CocoImage]:
    chosen = [
        images[index]._replace(file_name=as_on_disk(images[index].file_name, files.images))
        for index in scattered(len(images), limit)
    ]
    if not chosen:
        raise UserError(f"{files.annotations} has no image with an object to learn")
    for entry in chosen:
        if not (files.images / entry.file_name).is_file():
            raise UserError(
                f'{files.annotations} lists "{entry.file_name}", which is not in {files.images}'
            )
    return chosen
