"""A COCO instances file, checked and put into one regular form."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trimnorm.errors import UserError


class CocoImage(NamedTuple):
    file_name: str
    width: int
    height: int
    has_targets: bool
    # JSON, not objects: a fraction of the memory, and forked workers do not copy it.
    packed_objects: str

    @property
    def objects(self) -> list[dict[str, Any]]:
        """Each has a bbox, a segmentation, an area, iscrowd, and the file's category_id."""
        return json.loads(self.packed_objects)


@dataclass(frozen=True)
class CocoFile:
    images: list[CocoImage]
    categories: dict[int, str]


def read_coco(path: Path) -> CocoFile:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as JSON: {error}") from error
    try:
        return _parse(content)
    except KeyError as error:
        raise UserError(f"{path} is not a COCO instances file: it lacks a key {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a COCO instances file: {error}") from error


def is_target(annotation: dict[str, Any], width: int, height: int) -> bool:
    """Crowds are not trained on, nor is a box of which under a pixel lies in the image."""
    x, y, w, h = annotation["bbox"]
    visible = min(min(x + w, width) - max(x, 0), min(y + h, height) - max(y, 0))
    return not annotation["iscrowd"] and visible >= 1


def _parse(content: dict[str, Any]) -> CocoFile:
    categories = {int(entry["id"]): str(entry["name"]).strip() for entry in content["categories"]}
    objects: dict[str, list[dict[str, Any]]] = {str(i["id"]): [] for i in content["images"]}
    if len(objects) != len(content["images"]):
        raise ValueError("two of its images have the same id")
    if not any(entry.get("segmentation") for entry in content["annotations"]):
        raise ValueError("no annotation has a segmentation, and Mask R-CNN needs masks")
    for entry in content["annotations"]:
        name = f"annotation {entry.get('id', '')}"
        if str(entry["image_id"]) not in objects:
            raise ValueError(f"{name} has the image_id {entry['image_id']!r}, which no image has")
        if int(entry["category_id"]) not in categories:
            raise ValueError(f"{name} has the unlisted category_id {entry['category_id']!r}")
        objects[str(entry["image_id"])].append(_regular_object(name, entry))
    images = [_image(entry, objects.pop(str(entry["id"]))) for entry in content["images"]]
    return CocoFile(images, categories)


def _image(entry: dict[str, Any], objects: list[dict[str, Any]]) -> CocoImage:
    width, height = int(entry["width"]), int(entry["height"])
    has_targets = any(is_target(annotation, width, height) for annotation in objects)
    file_name = entry["file_name"].replace("\\", "/")
    return CocoImage(file_name, width, height, has_targets, json.dumps(objects))


def _regular_object(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    box = [float(value) for value in entry["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError(f"{name} has the bbox {entry['bbox']}, not [x, y, width, height]")
    x, y, w, h = box
    segmentation = entry.get("segmentation") or []
    if isinstance(segmentation, list):
        # pycocotools takes a polygon of two points for a box, and fails on a shorter one.
        polygons = [list(map(float, polygon)) for polygon in segmentation if len(polygon) >= 6]
        segmentation = polygons or [[x, y, x + w, y, x + w, y + h, x, y + h]]
    else:
        segmentation = {"size": segmentation["size"], "counts": segmentation["counts"]}
    return {
        "bbox": box,
        "segmentation": segmentation,
        "area": float(entry.get("area") or w * h),
        "iscrowd": int(entry.get("iscrowd") or 0),
        "category_id": int(entry["category_id"]),
    }
