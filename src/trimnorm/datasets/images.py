"""Finding and reading image files."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from trimnorm.errors import UserError

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
# What file managers, archivers and notebooks leave beside the images.
_LITTER = (".", "__MACOSX", "__pycache__", "@eaDir")


class ImageFile(NamedTuple):
    path: Path
    name: str  # relative to the folder that was listed
    label: str | None  # the name of the folder that holds it; None at the top


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(_LITTER)]
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(entries, key=lambda entry: entry.name)


def walk_files(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Sorted relative names of the files below `folder`. Follows links, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            below = walk_files(Path(entry.path), (*ancestors, real))
            yield from (f"{entry.name}/{name}" for name in below)
        else:
            yield entry.name


def walk_images(folder: Path) -> Iterator[str]:
    return (name for name in walk_files(folder) if name.lower().endswith(_SUFFIXES))


def list_images(folder: str | Path) -> list[ImageFile]:
    """Every image below `folder`, at any depth, sorted by name."""
    folder = Path(folder)
    files = [
        ImageFile(folder / name, name, PurePosixPath(name).parent.name or None)
        for name in walk_images(folder)
    ]
    if not files:
        raise UserError(f"{folder} holds no images; expected files ending in {' '.join(_SUFFIXES)}")
    return files


def read_image(path: str | Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white where it is transparent."""
    try:
        with Image.open(path) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {path} ({error}); replace or remove it") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
