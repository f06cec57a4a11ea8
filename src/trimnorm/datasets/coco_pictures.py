"""A COCO set's images, each the way round that it was annotated.

Some labelling tools show a photo upright, by its orientation tag, and others as its pixels are
stored. The file does not say which, but the size that it gives a photo taken sideways does.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from PIL.Image import Transpose

from trimnorm.common.fingerprints import spread
from trimnorm.datasets.coco_file import CocoImage
from trimnorm.datasets.deep_grey import Levels
from trimnorm.datasets.images import read_with_turn
from trimnorm.errors import UserError

_MOST_ASKED = 500  # images of each split
# Every other turn undoes itself.
_UNDO = {Transpose.ROTATE_90: Transpose.ROTATE_270, Transpose.ROTATE_270: Transpose.ROTATE_90}


@dataclass
class CocoPictures:
    splits: Sequence[tuple[Path, list[CocoImage]]]
    levels: Levels | None
    _drawn_upright: bool | None = None  # found out when an image first leaves it open

    def read(self, folder: Path, entry: CocoImage) -> Image.Image:
        path = folder / entry.file_name
        fitting = self._fitting(path, entry)
        if len(fitting) == 1:
            return next(iter(fitting.values()))
        if self._drawn_upright is None:
            self._drawn_upright = self._ask_the_others(path)
        return fitting[self._drawn_upright]

    def _fitting(self, path: Path, entry: CocoImage) -> dict[bool | None, Image.Image]:
        """The views that have the annotated size, by whether they are upright; None: no tag."""
        upright, turn = read_with_turn(path, self.levels)
        views: dict[bool | None, Image.Image] = {None: upright}
        if turn is not None:
            views = {True: upright, False: upright.transpose(_UNDO.get(turn, turn))}
        size = entry.width, entry.height
        if fitting := {key: view for key, view in views.items() if view.size == size}:
            return fitting
        raise UserError(
            f"{path} is {upright.width} × {upright.height}, but was annotated at "
            f"{entry.width} × {entry.height}; use the original image"
        )

    def _ask_the_others(self, doubtful: Path) -> bool:
        for folder, entries in self.splits:
            for entry in spread(entries, _MOST_ASKED):
                with suppress(UserError):  # the study may not even use that image
                    (upright, *others) = self._fitting(folder / entry.file_name, entry)
                    if upright is not None and not others:
                        return upright
        warnings.warn(
            f"{doubtful} has a tag that turns or mirrors it. Its annotations, and those of others "
            "like it, are taken to lie on the pixels as stored; if they were drawn on the upright "
            "picture, save the images upright, as `mogrify -auto-orient` does",
            stacklevel=2,
        )
        return False
