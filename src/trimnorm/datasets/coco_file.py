"""A COCO instances file, checked and put into one regular form."""

import json
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    FiniteFloat,
    PositiveInt,
    Tag,
    ValidationError,
)

from trimnorm.common.names import composed
from trimnorm.datasets import coco_objects
from trimnorm.datasets.coco_objects import CocoImage, CocoObject, is_target
from trimnorm.errors import UserError

_MAX_REACH = 100  # in sides of the image; pycocotools takes memory for every pixel of an outline
_SLACK = 2  # in pixels, by which a box and its outline may disagree

Model = TypeVar("Model", bound=BaseModel)


def _as_polygons(given: object) -> object:
    """Points may come in pairs, and one polygon without its outer list."""
    if not isinstance(given, list) or not given:
        return given or []
    if all(np.shape(x) == (2,) if isinstance(x, list) else np.isscalar(x) for x in given):
        given = [given]
    return [np.ravel(each).tolist() if isinstance(each, list) else each for each in given]


def _mask_form(given: object) -> Literal["runs", "polygons"]:
    return "runs" if given and isinstance(given, dict) else "polygons"


# Exporters write the same image id as 7, 7.0 or "7", and some use names.
_ImageId = Annotated[str, BeforeValidator(lambda value: str(value).removesuffix(".0"))]
_Polygons = Annotated[list[list[FiniteFloat]], BeforeValidator(_as_polygons), Tag("polygons")]


class _Category(BaseModel):
    id: int
    name: str


class _Image(BaseModel):
    id: _ImageId
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _Runs(BaseModel):
    size: tuple[int, int]
    counts: str | list[int]


class _Annotation(BaseModel):
    image_id: _ImageId
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    area: float | None = None
    iscrowd: int | None = None
    segmentation: Annotated[
        _Polygons | Annotated[_Runs, Tag("runs")], Discriminator(_mask_form)
    ] = []


class _File(BaseModel):
    categories: list[_Category]
    images: list[_Image]
    annotations: list[object]  # checked one at a time, since COCO's own take gigabytes


def read_coco(path: Path) -> tuple[list[CocoImage], dict[int, str]]:
    """Read an instances file into its images, and its categories' names by id.

    A mistake raises a `UserError` that says where it is.
    """
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as JSON: {error}") from error
    place = ""
    try:
        file = _validated(_File, content)
        categories = {each.id: composed(each.name).strip() for each in file.categories}
        images = {image.id: image for image in file.images}
        if len(images) != len(file.images):
            raise ValueError("two of its images have the same id")
        objects: dict[str, list[CocoObject]] = {key: [] for key in images}
        has_masks = False
        for number, given in enumerate(file.annotations):
            own_id = (
                f"the id {given['id']!r} at " if isinstance(given, dict) and "id" in given else ""
            )
            place = f"{own_id}annotations[{number}]: "
            annotation = _validated(_Annotation, given)
            if annotation.image_id not in images:
                raise ValueError(f"no image has the id {annotation.image_id}")
            if annotation.category_id not in categories:
                raise ValueError(f"no category has the id {annotation.category_id}")
            objects[annotation.image_id].append(_regular(annotation, images[annotation.image_id]))
            has_masks |= bool(annotation.segmentation)
        place = ""
        if not has_masks:
            raise ValueError("no annotation has a segmentation, and Mask R-CNN needs masks")
        # Near the origin a sound box repeats its outline's corners too, so one must lie farther.
        outlined = [
            (each["bbox"], each["segmentation"])
            for of_image in objects.values()
            for each in of_image
            if isinstance(each["segmentation"], list)
        ]
        if any(max(box[:2]) > 2 * _SLACK for box, _ in outlined) and all(
            np.allclose(box, coco_objects.bounds(mask), rtol=0, atol=_SLACK)
            for box, mask in outlined
        ):
            raise ValueError("each bbox is [left, top, right, bottom]; write [x, y, width, height]")
    except ValueError as error:
        raise UserError(f"{path} is not a usable COCO instances file: {place}{error}") from error
    packed = [
        CocoImage(
            image.file_name.replace("\\", "/"),
            image.width,
            image.height,
            any(is_target(each, image.width, image.height) for each in objects[key]),
            json.dumps(objects.pop(key)),
        )
        for key, image in images.items()
    ]
    return packed, categories


def _validated(model: type[Model], given: object) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])
        if problem["type"] == "missing":
            raise ValueError(f"{path[1:]} is missing") from None
        expected = "be an object" if problem["type"] == "model_type" else problem["msg"]
        expected = expected.removeprefix("Input should ")
        raise ValueError(
            f"{path[1:] or 'it'} should {expected}, got {problem['input']!r:.60}"
        ) from None


def _regular(annotation: _Annotation, image: _Image) -> CocoObject:
    """With flat polygons or checked run lengths as its mask. Without an outline: its box."""
    x, y, w, h = box = list(annotation.bbox)
    if max(box) <= 1 and 0 < w * h < 1:
        raise ValueError(f"the bbox {box} is scaled to 0 to 1; give it in pixels")
    regular = CocoObject(
        bbox=box,
        area=annotation.area or w * h,
        iscrowd=annotation.iscrowd or 0,
        category_id=annotation.category_id,
        segmentation=[],
    )
    if isinstance(mask := annotation.segmentation, _Runs):
        coco_objects.check_runs(mask.counts, mask.size, (image.height, image.width))
        regular["segmentation"] = mask.model_dump()
        return regular

    # pycocotools takes a polygon of two points for a box, and fails on a shorter one.
    polygons = [each for each in mask if len(each) >= 6] or [
        [x, y, x + w, y, x + w, y + h, x, y + h]
    ]
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError(f"a polygon has {len(polygon)} numbers; give each point an x and a y")
    left, top, right, bottom = corners = coco_objects.bounds(polygons)
    if (reach := max(map(abs, corners))) > _MAX_REACH * max(image.width, image.height):
        raise ValueError(f"it reaches {reach:g}, far outside its image; give it in pixels")
    apart = max(left - x - w, x - right, top - y - h, y - bottom) > _SLACK
    scaled = max(right, bottom) < _SLACK and max(w, h) > 2 * _SLACK
    if (apart or scaled) and is_target(regular, image.width, image.height):
        raise ValueError(
            f"the polygon spans x {left:g} to {right:g} and y {top:g} to {bottom:g}, but the bbox "
            f"is {box}; give both in pixels, the polygon as [[x, y, x, y, ...]]"
        )
    regular["segmentation"] = polygons
    return regular
