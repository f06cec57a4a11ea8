"""A tensor's largest |value|, where it lies, and the median |value| to compare it with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trimnorm.inspection.measure.passes.reference import PATTERN_SIZES
from trimnorm.inspection.record import PeakFigures, json_number


class FeatureMap(NamedTuple):
    """The shape of one input's values in one channel, and the batch's padding."""

    height: int  # 0 for a sequence
    width: int
    real: np.ndarray | None = None  # (N, S): False at the padding
    tokens_down: bool = False  # the mask runs along the height, and not the width

    def without_padding(self, place: np.ndarray) -> Sequence[np.ndarray]:
        """Convert flat places of shape (N, C) to what they would be if no input were padded.

        Returns:
            The places, and the heights and widths of their feature maps, each of shape (N, C).
        """
        height: int | np.ndarray = self.height
        width: int | np.ndarray = self.width
        if self.real is not None:
            ranks, lengths = (self.real.cumsum(1) - 1).clip(0), self.real.sum(1, keepdims=True)
            down, across = np.divmod(place, width)
            if self.tokens_down:
                place, height = np.take_along_axis(ranks, down, 1) * width + across, lengths
            else:
                place, width = down * lengths + np.take_along_axis(ranks, across, 1), lengths
        return [np.broadcast_to(part, place.shape) for part in (place, height, width)]


def position_and_grid(place: int, height: int, width: int) -> tuple[list[int], list[int]]:
    """Convert a flat place and its feature map's size to the record's `position` and `grid`."""
    return (list(divmod(place, width)), [height, width]) if height else ([place], [width])


@dataclass
class Peak:
    """The finite value of largest size so far. Of equal ones, the first stays."""

    value: float = 0.0
    channel: int = 0
    index: int | None = None  # of its input
    id: str | None = None
    position: list[int] = field(default_factory=list)
    grid: list[int] = field(default_factory=list)

    def add(
        self, value: float, at: int, shape: Sequence[int], layout: FeatureMap, first: int | None
    ) -> None:
        """Take in one batch's value of largest size.

        Args:
            value: With its sign.
            at: Its flat index in the batch.
            shape: The batch's (N, C, S).
            layout: How the S values of a channel are laid out.
            first: The index of the input in row 0, or None if the rows are not the inputs.
        """
        if not abs(self.value) < abs(value) < math.inf:
            return
        row, self.channel, place = map(int, np.unravel_index(at, shape))
        self.value, self.id, self.index, self.position, self.grid = value, None, None, [], []
        if first is not None:
            unpadded = layout.without_padding(np.full((shape[0], 1), place))
            self.position, self.grid = position_and_grid(*(int(each[row, 0]) for each in unpadded))
            self.index = first + row

    def summary(self, counts: np.ndarray) -> PeakFigures | None:
        """Compare the peak with the median of the values whose sizes `counts` holds, by pattern."""
        running = counts.cumsum()
        if not (total := int(running[-1])):
            return None
        middle = []
        for rank in (total - 1) // 2, total // 2:
            pattern = int(running.searchsorted(rank, "right"))
            size = PATTERN_SIZES[pattern]
            if pattern % 2:  # an interval under 1.6% wide, whose values count as evenly spread
                share = (rank - running[pattern - 1] + 0.5) / counts[pattern]
                size += (2 * share - 1) * (size - PATTERN_SIZES[pattern - 1])
            middle.append(float(size))
        median = sum(middle) / 2
        return {
            "value": self.value,
            "median": median,
            "ratio": json_number(abs(self.value) / median),
            "index": self.index,
            "id": self.id,
            "channel": self.channel,
            "position": self.position,
            "grid": self.grid,
        }
