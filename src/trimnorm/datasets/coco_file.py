"""A COCO instances file, checked and put into one regular form."""

import json
import math
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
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
            categories[int(entry["id"])] = unicodedata.normalize("NFC", entry["name"]).strip()
    objects: dict[str, list[dict[str, Any]]] = {_id(i["id"]): [] for i in content["images"]}
    if len(objects) != len(content["images"]):
        raise ValueError("two of its images have the same id")
    if not any(entry.get("segmentation") for entry in content["annotations"]):
        raise ValueError("no annotation has a segmentation, and Mask R-CNN needs masks")
    for number, entry in enumerate(content["annotations"]):
        with _blaming(f"annotations[{number}]"):
            if _id(entry["image_id"]) not in objects:
                raise ValueError(f"no image has the id {entry['image_id']!r}")
            if int(entry["category_id"]) not in categories:
                raise ValueError(f"no category has the id {entry['category_id']!r}")
            objects[_id(entry["image_id"])].append(_regular_object(entry))
    images = []
    for number, entry in enumerate(content["images"]):
        with _blaming(f"images[{number}]"):
            images.append(_image(entry, objects.pop(_id(entry["id"]))))
    return CocoFile(images, categories)


def _id(value: Any) -> str:
    """Exporters write the same image id as 7, 7.0 or "7", and some use names."""
    return str(value).removesuffix(".0")


def _image(entry: dict[str, Any], objects: list[dict[str, Any]]) -> CocoImage:
    width, height = int(entry["width"]), int(entry["height"])
    has_targets = any(is_target(annotation, width, height) for annotation in objects)
    file_name = entry["file_name"].replace("\\", "/")
    return CocoImage(file_name, width, height, has_targets, json.dumps(objects))


def _regular_object(entry: dict[str, Any]) -> dict[str, Any]:
    box = [float(value) for value in entry["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError(f"the bbox is {entry['bbox']}, not [x, y, width, height]")
    x, y, w, h = box
    segmentation = entry.get("segmentation") or []
    if isinstance(segmentation, list):
        # pycocotools takes a polygon of two points for a box, and fails on a shorter one.
        polygons = [list(map(float, polygon)) for polygon in segmentation if len(polygon) >= 6]
        segmentation = polygons or [[x, y, x + w, y, x + w, y + h, x, y + h]]
    else:
        counts = segmentation["counts"]
        segmentation = {
            "size": list(map(int, segmentation["size"])),
            "counts": counts if isinstance(counts, str) else list(map(int, counts)),
        }
    return {
        "bbox": box,
        "segmentation": segmentation,
        "area": float(entry.get("area") or w * h),
        "iscrowd": int(entry.get("iscrowd") or 0),
        "category_id": int(entry["category_id"]),
    }
