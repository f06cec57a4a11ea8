"""Grey images of more than 8 bits, brought to 8 at one scale for a whole set.

A file does not say how much of its range it uses: a 12-bit camera writes 16-bit PNGs. Stretching
each image by itself would erase the differences in brightness, which may be the signal.
"""

import math
import statistics
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from trimnorm.common.fingerprints import spread

Levels = tuple[float, float]  # the values that show as black and as white

HIGH_BYTE: Levels = 0, 2**16  # as the first release read every set

_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")
_READERS = 8
_COLOUR_IMAGES_MEASURED = 32
_HIGH_BYTE_OF_12_BITS = 16
_FEWEST_SHADES = 8  # of 256, for an image to count as visible


class _Span(NamedTuple):
    low: float
    high: float
    whole: bool  # integers


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_bytes(image: Image.Image, levels: Levels | None) -> Image.Image:
    """Without `levels`, the image is a set of its own. A NaN is black."""
    black, white = levels or _levels([_span(image)])
    shades = (np.asarray(image, np.float64) - black) * (256 / (white - black))
    return Image.fromarray(np.nan_to_num(shades).clip(0, 255).astype(np.uint8))


def measure_levels(paths: Iterable[Path]) -> Levels | None:
    """Of the deep images among `paths`, if any. A broken file is left for its reader to name."""
    deep, colour = [], []
    for path in paths:
        if path.suffix.lower() in _DEEP_SUFFIXES:
            with suppress(Exception), Image.open(path) as image:
                if is_deep(image):
                    deep.append(path)
                elif ";16" in str(image.tile):
                    colour.append(path)
    _check_colour(colour)
    with ThreadPoolExecutor(_READERS) as pool:
        read = zip(deep, pool.map(_read_span, deep), strict=True)
        spans = {path: span for path, span in read if span}
    if not spans:
        return None
    black, white = _levels(list(spans.values()))
    widths = [span.high - span.low for span in spans.values() if span.high > span.low]
    if widths and 256 * statistics.median(widths) / (white - black) < _FEWEST_SHADES:
        path, span = max(spans.items(), key=lambda item: max(-item[1].low, item[1].high))
        warnings.warn(
            f"most images are nearly blank at the set's one scale, from {black:g} to {white:g}; "
            f"{path} has values from {span.low:g} to {span.high:g}. If that is a hot pixel or a "
            "mark for missing data, mend or remove the file; or else rescale the images",
            stacklevel=2,
        )
    return black, white


def _check_colour(paths: list[Path]) -> None:
    """Of 16-bit colour Pillow gives only the high byte, so no scale can bring the rest back."""
    spans = filter(None, map(_read_span, spread(paths, _COLOUR_IMAGES_MEASURED)))
    if max((span.high for span in spans), default=255) < _HIGH_BYTE_OF_12_BITS:
        warnings.warn(
            f"16-bit colour images such as {paths[0]} use at most 12 of their bits, and read as "
            "nearly black; rescale them to 8 bits, or to all 16",
            stacklevel=3,
        )


def _levels(spans: list[_Span]) -> Levels:
    """Rounded up to 8, 10, 12, ... bits, or for floats to a power of two, so like sets agree."""
    black = min(0, *(span.low for span in spans))
    bits = math.log2(max(span.high for span in spans) - black or 1)
    if all(span.whole for span in spans):
        return black, black + 2.0 ** max(8, 2 * math.ceil(bits / 2))
    return black, black + 2.0 ** math.ceil(bits)


def _span(image: Image.Image) -> _Span:
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return _Span(float(low), float(high), image.mode != "F")


def _read_span(path: Path) -> _Span | None:
    with suppress(Exception), Image.open(path) as image:
        return _span(image if is_deep(image) else image.convert("RGB"))
    return None
