"""Finding and reading image files."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import ExifTags, Image
from PIL.Image import Transpose

from trimnorm.common.words import count, listed
from trimnorm.datasets.deep_grey import Levels, is_deep, to_bytes
from trimnorm.errors import UserError

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
# Pictures that would be missed if they were skipped like any other file.
_UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".exr", ".hdr", ".tga", ".pbm", ".pnm"),
    *(".psd", ".svg", ".dcm", ".nii", ".nii.gz", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
# What file managers, archivers and notebooks leave beside the images.
_LITTER = (".", "__MACOSX", "__pycache__", "@eaDir")

# Models' preprocessing enlarges the shorter side, which takes gigabytes for a thinner strip.
_MAX_ASPECT_RATIO = 1000

# What brings the stored pixels upright, by the value of the orientation tag.
_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_ORIENTATION_HOLDERS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, without hidden files and those that tools leave."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(_LITTER)]
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(entries, key=lambda entry: entry.name)


def walk_files(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the sorted names of the files below `folder`. Follows links, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            below = walk_files(Path(entry.path), (*ancestors, real))
            yield from (f"{entry.name}/{name}" for name in below)
        else:
            yield entry.name


def is_image(name: str) -> bool:
    """Whether the name ends like that of an image that can be read."""
    return name.lower().endswith(_SUFFIXES)


def walk_images(folder: Path) -> Iterator[str]:
    """Yield the images among `walk_files(folder)`."""
    return filter(is_image, walk_files(folder))


def describe_unread(folder: Path, names: Sequence[str]) -> str | None:
    """Name the pictures that cannot be read, less raw files with a JPEG beside them; or None."""
    unread = [name for name in names if name.lower().endswith(_UNREAD_SUFFIXES)]
    stems = {name.rpartition(".")[0] for name in names if is_image(name)} if unread else ()
    if not (unread := [name for name in unread if name.rpartition(".")[0] not in stems]):
        return None
    return (
        f"{folder} has {count(len(unread), 'file')} of a kind that is not read "
        f"({listed(unread, 4)}); convert pictures to PNG or JPEG"
    )


def list_images(folder: Path) -> list[str]:
    """Return the sorted names of the images below `folder`, and warn of pictures left out."""
    names = list(walk_files(folder))
    unread = describe_unread(folder, names)
    if not any(map(is_image, names)):
        expected = f"{folder} holds no images; expected files ending in {' '.join(_SUFFIXES)}"
        raise UserError(unread or expected)
    if unread:
        warnings.warn(unread, stacklevel=2)
    return list(filter(is_image, names))


def read_image(path: str | Path, levels: Levels | None = None) -> Image.Image:
    """Return the picture as a viewer shows it: upright, in RGB, on white where it is transparent.

    `levels` are those of the set that it belongs to, for grey of more than 8 bits.
    """
    return read_with_turn(path, levels)[0]


def read_with_turn(path: str | Path, levels: Levels | None) -> tuple[Image.Image, Transpose | None]:
    """Return what `read_image` does, and the turn that has brought the picture upright."""
    try:
        with Image.open(path) as image:
            if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(
                    f"it is {image.width} × {image.height}, and one side may be at most "
                    f"{_MAX_ASPECT_RATIO} times the other"
                )
            # Pillow turns a TIFF as it loads it, and forgets the tag.
            turned = find_turn(image) if image.format == "TIFF" else None
            image.load()
            turn = find_turn(image)
            # convert() would clip deep grey at 255, and ignore transparency.
            picture = to_bytes(image, levels) if is_deep(image) else image
            if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
                white = Image.new("RGBA", picture.size, "white")
                picture = Image.alpha_composite(white, picture.convert("RGBA"))
            picture = picture.convert("RGB")
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise UserError(f"cannot read the image {path} ({error}); replace or remove it") from error
    for key in _ORIENTATION_HOLDERS:  # or a user's preprocessing might turn it again
        picture.info.pop(key, None)
    return (picture, turned) if turn is None else (picture.transpose(turn), turn)


def find_turn(image: Image.Image) -> Transpose | None:
    """Return the turn that the image's orientation tag asks for, if any."""
    # Not `ImageOps.exif_transpose`, which writes every tag anew and fails on any odd one.
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are sound, and the orientation in the XMP text may be too
        found = re.search(r'tiff:Orientation(?:="|>)(\d)', str(image.info))
        return _TURNS.get(int(found[1])) if found else None
