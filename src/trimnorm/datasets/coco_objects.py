"""The objects in a COCO image, each with a box and a mask of polygons or run lengths."""

import json
from typing import NamedTuple, TypedDict

import numpy as np

Mask = list[list[float]] | dict[str, object]  # polygons as x, y, x, y, ...; or "size" and "counts"


class CocoObject(TypedDict):
    """An annotation, in the one form that pycocotools and the loader take."""

    bbox: list[float]
    segmentation: Mask
    area: float
    iscrowd: int
    category_id: int


class CocoImage(NamedTuple):
    """An image's entry. Its objects stay JSON: less memory, which forked workers do not copy."""

    file_name: str
    width: int
    height: int
    has_targets: bool
    packed_objects: str

    @property
    def objects(self) -> list[CocoObject]:
        return json.loads(self.packed_objects)


def is_target(annotation: CocoObject, width: int, height: int) -> bool:
    """Crowds are not trained on, nor is a box of which under a pixel lies in the image."""
    x, y, w, h = annotation["bbox"]
    visible = min(min(x + w, width) - max(x, 0), min(y + h, height) - max(y, 0))
    return not annotation["iscrowd"] and visible >= 1


def decode_mask(segmentation: Mask, width: int, height: int) -> np.ndarray:
    """Return the mask as an array of shape (height, width)."""
    from pycocotools import mask as rle

    if isinstance(segmentation, list):
        segmentation = rle.merge(rle.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        segmentation = rle.frPyObjects(segmentation, height, width)
    return rle.decode(segmentation)


def bounds(polygons: list[list[float]]) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of the polygons."""
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def check_runs(counts: str | list[int], size: tuple[int, int], image_size: tuple[int, int]) -> None:
    """Refuse wrong run lengths, for which pycocotools returns memory that it never wrote."""
    if size != image_size:
        raise ValueError(f"the mask has size {list(size)}, but its image is {list(image_size)}")
    height, width = size
    runs = _unpack(counts) if isinstance(counts, str) else counts
    if sum(runs) != width * height or min(runs, default=0) < 0:
        raise ValueError(
            f"the mask's counts add up to {sum(runs)}, and must be lengths that cover its "
            f"{width * height} pixels; encode it again with pycocotools.mask.encode"
        )


def _unpack(text: str) -> list[int]:
    """The run lengths in COCO's compressed form, which pycocotools does not give back.

    A character, less 48, holds five bits of a signed number, lowest first; a sixth bit says that
    more follow. From the fourth on, a number is a difference from the run two places before.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    if not text or codes.min() < 0 or codes.max() > 63 or codes[-1] > 31:
        raise ValueError(
            f"the mask's counts {text[:20]!r} are not in COCO's compressed form; "
            "store those of pycocotools.mask.encode with .decode()"
        )
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    places = np.arange(len(codes)) - starts.repeat(lengths)
    runs = np.add.reduceat((codes & 31) << 5 * places, starts) - (codes[ends] >> 4 << 5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()
