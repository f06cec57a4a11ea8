"""Grey images of more than 8 bits, brought to 8 at one scale for a whole set.

A file does not say how much of its range it uses: a 12-bit camera writes 16-bit PNGs. Stretching
each image by itself would erase the differences in brightness, which may be the signal.
"""

import math
import statistics
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from trimnorm.errors import UserError

Levels = tuple[float, float]  # the values that show as black and as white

_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")
_HIGH_BYTE_OF_12_BITS = 16
_MIN_SHADES = 8  # of 256, that the median image must keep


class _Range(NamedTuple):
    low: float
    high: float
    is_integer: bool


def is_deep(image: Image.Image) -> bool:
    """Whether the image is grey, with more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def to_bytes(image: Image.Image, levels: Levels | None) -> Image.Image:
    """Bring a deep image to 8 bits. Without `levels` it is a set of its own. A NaN is black."""
    black, white = levels or _levels([_range(image)])
    shades = (np.asarray(image, np.float64) - black) * (256 / (white - black))
    return Image.fromarray(np.nan_to_num(shades).clip(0, 255).astype(np.uint8))


def measure_levels(paths: Iterable[Path]) -> Levels | None:
    """Return the scale for the deep images among `paths`, if there are any.

    A set that 8 bits cannot show is refused. A broken file is left for its reader to name.
    """
    grey, colour = [], []
    for path in paths:
        if path.suffix.lower() in _DEEP_SUFFIXES:
            with suppress(Exception), Image.open(path) as image:
                if is_deep(image):
                    grey.append(path)
                elif ";16" in str(image.tile):
                    colour.append(path)
    # Of 16-bit colour Pillow gives only the high byte, so no scale can bring the rest back.
    highest = (found.high if found else math.inf for found in map(_read_range, colour))
    if colour and all(high < _HIGH_BYTE_OF_12_BITS for high in highest):
        raise UserError(
            f"the 16-bit colour images, such as {colour[0]}, use at most 12 of their bits, and "
            "would read as nearly black; rescale them to 8 bits, or to all 16"
        )

    with ThreadPoolExecutor(8) as pool:
        read = zip(grey, pool.map(_read_range, grey), strict=True)
        ranges = {path: found for path, found in read if found}
    if not ranges:
        return None
    black, white = _levels(list(ranges.values()))
    widths = [each.high - each.low for each in ranges.values() if each.high > each.low]
    if widths and 256 * statistics.median(widths) / (white - black) < _MIN_SHADES:
        path, extreme = max(ranges.items(), key=lambda item: max(-item[1].low, item[1].high))
        raise UserError(
            f"most images would keep under {_MIN_SHADES} shades of grey at the set's one scale, "
            f"from {black:g} to {white:g}; {path} has values from {extreme.low:g} to "
            f"{extreme.high:g}. If that is a hot pixel or a mark for missing data, mend or remove "
            "the file; or else rescale the images, or load them with a module:function of your own"
        )
    return black, white


def _levels(ranges: list[_Range]) -> Levels:
    """Rounded up to 8, 10, 12, ... bits, or for floats to a power of two, so like sets agree."""
    black = min(0, *(each.low for each in ranges))
    bits = math.log2(max(each.high for each in ranges) - black or 1)
    if all(each.is_integer for each in ranges):
        return black, black + 2.0 ** max(8, 2 * math.ceil(bits / 2))
    return black, black + 2.0 ** math.ceil(bits)


def _range(image: Image.Image) -> _Range:
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return _Range(float(low), float(high), image.mode != "F")


def _read_range(path: Path) -> _Range | None:
    with suppress(Exception), Image.open(path) as image:
        return _range(image if is_deep(image) else image.convert("RGB"))
    return None
