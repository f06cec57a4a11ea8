"""A tensor's largest |value|, where it lies, and the median |value| to set it against."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trimnorm.inspection.measure.passes import BitCounts
from trimnorm.inspection.measure.passes.definition import FINITE_PATTERNS, PATTERN_SIZES
from trimnorm.inspection.record import PeakFigures, json_number


class Grid(NamedTuple):
    """The shape of one input's values in one channel. A sequence has a height of 0."""

    height: int
    width: int
    real: np.ndarray | None = None  # (N, S): False at the padding
    tokens_down: bool = False  # the mask runs along the height

    def unpadded(self, place: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        """Places, of shape (N, C), and the height and width, as if no input had been padded."""
        if self.real is None:
            return place, self.height, self.width
        ranks, lengths = (self.real.cumsum(1) - 1).clip(0), self.real.sum(1, keepdims=True)
        down, across = np.divmod(place, self.width)
        if self.tokens_down:
            return np.take_along_axis(ranks, down, 1) * self.width + across, lengths, self.width
        return down * lengths + np.take_along_axis(ranks, across, 1), self.height, lengths


def position_in(place: int, height: int, width: int) -> tuple[list[int], list[int]]:
    """A position and its grid, as the record has them."""
    return (list(divmod(place, width)), [height, width]) if height else ([place], [width])


class Peak:
    """The first of equal ones stays."""

    def __init__(self) -> None:
        self.value = 0.0
        self._channel = 0
        self._index: int | None = None
        self._id: str | None = None
        self._position: tuple[list[int], list[int]] = [], []

    def add(
        self, value: float, at: int, shape: Sequence[int], grid: Grid, first: int | None
    ) -> None:
        """`at` is a flat index into (N, C, S). `first` numbers row 0, if the rows are inputs."""
        if not abs(self.value) < abs(value) < math.inf:
            return
        row, self._channel, place = map(int, np.unravel_index(at, shape))
        self.value, self._id, self._index, self._position = value, None, None, ([], [])
        if first is not None:
            found = grid.unpadded(np.full((shape[0], 1), place))
            own = [int(np.broadcast_to(each, (shape[0], 1))[row, 0]) for each in found]
            self._index, self._position = first + row, position_in(*own)

    def name(self, first: int, ids: Sequence[Any]) -> None:
        """Take the input's id, if it is in this batch."""
        if self._index is not None and 0 <= self._index - first < len(ids):
            self._id = str(ids[self._index - first])

    def summary(self, counts: BitCounts) -> PeakFigures | None:
        if not (median := median_size(counts)):
            return None
        return {
            "value": self.value,
            "median": median,
            "ratio": json_number(abs(self.value) / median),
            "index": self._index,
            "id": self._id,
            "channel": self._channel,
            "position": self._position[0],
            "grid": self._position[1],
        }


def median_size(counts: BitCounts) -> float:
    """Of the finite values but zero, which a ReLU would make the median. 0 if there are none.

    An odd pattern is an interval, under 1.6% wide, whose values are taken as evenly spread.
    """
    running = counts.patterns.reshape(2, -1)[:, :FINITE_PATTERNS].sum(0)
    running[0] = 0
    total = int(running.cumsum(out=running)[-1])

    def size_at(rank: int) -> float:
        pattern = int(running.searchsorted(rank, "right"))
        below, size = running[pattern - 1], PATTERN_SIZES[pattern]
        if pattern % 2 == 0:
            return float(size)
        low, share = PATTERN_SIZES[pattern - 1], (rank - below + 0.5) / (running[pattern] - below)
        return float(low + 2 * (size - low) * share)

    return (size_at((total - 1) // 2) + size_at(total // 2)) / 2 if total else 0.0
