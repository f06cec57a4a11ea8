"""COCO images with their boxes and masks, in the form that torchvision's detectors take."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trimnorm.common.fingerprints import combine, digest_file, digest_files
from trimnorm.common.names import as_on_disk
from trimnorm.datasets.batches import Batch, Data, DataInfo
from trimnorm.datasets.coco_file import CocoFile, CocoImage, is_target, read_coco
from trimnorm.datasets.coco_masks import decode_mask
from trimnorm.datasets.coco_pictures import CocoPictures
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.deep_grey import measure_levels
from trimnorm.datasets.folders import VAL_NAMES
from trimnorm.datasets.images import walk_images
from trimnorm.datasets.streamed import Sample, StreamedSplit
from trimnorm.datasets.subsets import scattered
from trimnorm.errors import UserError

_BESIDE_IMAGES = "_annotations.coco.json"


@dataclass(frozen=True)
class CocoSamples:
    """Whole images in [0, 1]; the detector resizes them. Label 0 is the background."""

    folder: Path
    images: list[CocoImage]
    label_of: dict[int, int]
    flip: bool
    pictures: CocoPictures

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        entry = self.images[index]
        width, height = entry.width, entry.height
        picture = self.pictures.read(self.folder, entry)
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
        image_id = torch.tensor(index)
        return image, {"boxes": boxes, "labels": labels, "masks": masks, "image_id": image_id}

    def ground_truth(self) -> dict[str, Any]:
        """These images as a COCO file, with the image ids and the labels that the samples have."""
        annotations = [
            item | {"image_id": index, "category_id": self.label_of[item["category_id"]]}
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


def _as_lists(samples: list[Sample]) -> Batch:
    return Batch([image for image, _ in samples], [target for _, target in samples])


def find_annotations(root: Path, split: str) -> list[Path]:
    """In COCO's own layout, or in the one that labelling tools export."""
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


class CocoFolder:
    def __init__(self, train_annotations: Path, validate_on_train: bool) -> None:
        if importlib.util.find_spec("pycocotools") is None:
            raise UserError("COCO data needs pycocotools; install trimnorm[detection]")
        self.train = self.val = _with_images(train_annotations)
        if not validate_on_train:
            self.val = _with_images(_val_annotations(train_annotations))

    def fingerprint(self) -> str:
        splits = (self.train, self.val)
        images = [digest_files(split.images, list(walk_images(split.images))) for split in splits]
        return combine(*images, *(digest_file(split.annotations) for split in splits))

    def load(self, config: DataConfig, device: torch.device) -> Data:
        train_file = read_coco(self.train.annotations)
        label_of = {key: label for label, key in enumerate(sorted(train_file.categories), 1)}
        annotated = [entry for entry in train_file.images if entry.has_targets]
        train = _limited(annotated, config.train_limit, self.train)
        val_images = train if config.validate_on_train else self._read_val(train_file).images
        val = _limited(val_images, config.val_limit, self.val)
        used = (self.train.images, train), (self.val.images, val)
        levels = measure_levels(folder / each.file_name for folder, part in used for each in part)
        listed = (self.train.images, train_file.images), (self.val.images, val_images)
        pictures = CocoPictures(listed, levels)

        def streamed(files: _SplitFiles, images: list[CocoImage], flip: bool) -> StreamedSplit:
            samples = CocoSamples(files.images, images, label_of, flip, pictures)
            return StreamedSplit(samples, device, config.workers, _as_lists)

        shape = (3, config.image_size, config.image_size) if config.image_size else None
        return Data(
            DataInfo("detection", len(label_of) + 1, shape, len(train), len(val)),
            streamed(self.train, train, config.augment),
            streamed(self.val, val, flip=False),
            config,
            name_of=lambda index: train[index].file_name,
        )

    def _read_val(self, train_file: CocoFile) -> CocoFile:
        val_file = read_coco(self.val.annotations)
        for key, name in val_file.categories.items():
            if train_file.categories.get(key) != name:
                raise UserError(
                    f'category {key} is "{name}" in {self.val.annotations}, but not in '
                    f"{self.train.annotations.name}; number the categories alike in both"
                )
        return val_file


def _val_annotations(train_annotations: Path) -> Path:
    root = train_annotations.parent.parent
    year = train_annotations.stem.partition("train")[2]
    for name in VAL_NAMES:
        for found in find_annotations(root, name + year):
            return found
    raise UserError(f"{root} has training annotations, but no annotations/instances_val{year}.json")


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
