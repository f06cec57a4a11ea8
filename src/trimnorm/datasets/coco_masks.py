"""An object's mask in a COCO file: polygons, or run lengths.

pycocotools checks neither. Given wrong ones, it returns memory that it never wrote, or hangs.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

Polygons = list[list[float]]  # each as x, y, x, y, ...

_FARTHEST = 100  # in sides of the image; pycocotools takes memory for every pixel of an outline
_SLACK = 2  # in pixels, by which a box and its outline may disagree


def decode_mask(segmentation: Any, width: int, height: int) -> np.ndarray:
    """From one of the regular forms."""
    from pycocotools import mask as rle

    if isinstance(segmentation, list):
        segmentation = rle.merge(rle.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        segmentation = rle.frPyObjects(segmentation, height, width)
    return rle.decode(segmentation)


def regular_polygons(given: list[Any], box: list[float], side: int) -> Polygons:
    """Points may come in pairs, and one polygon without its outer list. Without any: the box."""
    if given and all(np.isscalar(item) or len(item) == 2 == np.size(item) for item in given):
        given = [given]
    # pycocotools takes a polygon of two points for a box, and fails on a shorter one.
    polygons = [flat for flat in (np.ravel(each).astype(float) for each in given) if len(flat) >= 6]
    x, y, w, h = box
    polygons = polygons or [np.array([x, y, x + w, y, x + w, y + h, x, y + h])]
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError(f"a polygon has {len(polygon)} numbers; give each point an x and a y")
        if not (farthest := np.abs(polygon).max()) <= _FARTHEST * side:
            raise ValueError(f"it reaches {farthest:g}, far outside its image; give it in pixels")
    return [polygon.tolist() for polygon in polygons]


def check_outline(polygons: Polygons, box: list[float]) -> None:
    left, top, right, bottom = _bounds(polygons)
    x, y, w, h = box
    apart = max(left - x - w, x - right, top - y - h, y - bottom) > _SLACK
    if apart or (max(right, bottom) < _SLACK and max(w, h) > 2 * _SLACK):
        raise ValueError(
            f"the polygon spans x {left:g} to {right:g} and y {top:g} to {bottom:g}, but the bbox "
            f"is {box}; give both in pixels, the polygon as [[x, y, x, y, ...]]"
        )


def boxes_hold_corners(objects: Iterable[dict[str, Any]]) -> bool:
    """Whether every box repeats its outline's two corners. Near the origin, sound ones do too."""
    telling = False
    for item in objects:
        if isinstance(item["segmentation"], list):
            if not np.allclose(item["bbox"], _bounds(item["segmentation"]), rtol=0, atol=_SLACK):
                return False
            telling |= max(item["bbox"][:2]) > 2 * _SLACK
    return telling


def regular_runs(given: dict[str, Any], width: int, height: int) -> dict[str, Any]:
    size, counts = list(map(int, given["size"])), given["counts"]
    if size != [height, width]:
        raise ValueError(f"the mask has size {size}, but its image is {[height, width]}")
    if isinstance(counts, str):
        runs = _unpack(counts)
    else:
        runs = counts = list(map(int, counts))
    if sum(runs) != width * height or min(runs, default=0) < 0:
        raise ValueError(
            f"the mask's counts add up to {sum(runs)}, and must be lengths that cover its "
            f"{width * height} pixels; encode it again with pycocotools.mask.encode"
        )
    return {"size": size, "counts": counts}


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


def _bounds(polygons: Polygons) -> tuple[float, float, float, float]:
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)
