"""A COCO instances file, checked and put into one regular form."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trimnorm.common.names import composed
from trimnorm.datasets import coco_masks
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
    with _blaming(f"{path} is not a usable COCO instances file"):
        return _parse(content)


def is_target(annotation: dict[str, Any], width: int, height: int) -> bool:
    """Crowds are not trained on, nor is a box of which under a pixel lies in the image."""
    x, y, w, h = annotation["bbox"]
    visible = min(min(x + w, width) - max(x, 0), min(y + h, height) - max(y, 0))
    return not annotation["iscrowd"] and visible >= 1


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{place}: the key {error} is missing") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{place}: {error}") from error


def _parse(content: dict[str, Any]) -> CocoFile:
    categories = {}
    for number, entry in enumerate(content["categories"]):
        with _blaming(f"categories[{number}]"):
            categories[int(entry["id"])] = composed(entry["name"]).strip()
    images = {}
    for number, entry in enumerate(content["images"]):
        with _blaming(f"images[{number}]"):
            file_name = entry["file_name"].replace("\\", "/")
            images[_id(entry["id"])] = file_name, int(entry["width"]), int(entry["height"])
    if len(images) != len(content["images"]):
        raise ValueError("two of its images have the same id")
    if not any(entry.get("segmentation") for entry in content["annotations"]):
        raise ValueError("no annotation has a segmentation, and Mask R-CNN needs masks")
    objects: dict[str, list[dict[str, Any]]] = {key: [] for key in images}
    for number, entry in enumerate(content["annotations"]):
        by_id = f"the id {entry['id']!r} at " if "id" in entry else ""
        with _blaming(f"{by_id}annotations[{number}]"):
            if (key := _id(entry["image_id"])) not in images:
                raise ValueError(f"no image has the id {entry['image_id']!r}")
            if int(entry["category_id"]) not in categories:
                raise ValueError(f"no category has the id {entry['category_id']!r}")
            objects[key].append(_regular_object(entry, *images[key][1:]))
    if coco_masks.boxes_hold_corners(item for items in objects.values() for item in items):
        raise ValueError("each bbox is [left, top, right, bottom]; write [x, y, width, height]")
    return CocoFile([_image(*images[key], objects.pop(key)) for key in images], categories)


def _id(value: Any) -> str:
    """Exporters write the same image id as 7, 7.0 or "7", and some use names."""
    return str(value).removesuffix(".0")


def _image(file_name: str, width: int, height: int, objects: list[dict[str, Any]]) -> CocoImage:
    has_targets = any(is_target(annotation, width, height) for annotation in objects)
    return CocoImage(file_name, width, height, has_targets, json.dumps(objects))


def _regular_object(entry: dict[str, Any], width: int, height: int) -> dict[str, Any]:
    box = [float(value) for value in entry["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError(f"the bbox is {entry['bbox']}, not [x, y, width, height]")
    if max(box) <= 1 and 0 < box[2] * box[3] < 1:
        raise ValueError(f"the bbox {box} is scaled to 0 to 1; give it in pixels")
    regular: dict[str, Any] = {
        "bbox": box,
        "area": float(entry.get("area") or box[2] * box[3]),
        "iscrowd": int(entry.get("iscrowd") or 0),
        "category_id": int(entry["category_id"]),
    }
    segmentation = entry.get("segmentation") or []
    if not isinstance(segmentation, list):
        return regular | {"segmentation": coco_masks.regular_runs(segmentation, width, height)}
    polygons = coco_masks.regular_polygons(segmentation, box, max(width, height))
    if is_target(regular, width, height):
        coco_masks.check_outline(polygons, box)
    return regular | {"segmentation": polygons}
