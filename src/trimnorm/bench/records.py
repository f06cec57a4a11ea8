"""The benchmark's results as plain records."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Setup:
    """What the user chose for the run."""

    device: torch.device
    rounds: int
    batch: int


class Spread(NamedTuple):
    """A figure over the rounds."""

    median: float
    low: float  # first quartile
    high: float  # third quartile


@dataclass
class Row:
    """One shape or model."""

    case: str
    ms: Spread | None  # our time; None if the row is only about memory
    # Our time over each peer's, paired by round.
    ratios: dict[str, Spread] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Table:
    """Rows with the same peers and figures."""

    title: str
    rows: list[Row]

    def geometric_means(self) -> dict[str, float]:
        """Our time over each peer's, across the rows."""
        return {
            peer: statistics.geometric_mean(row.ratios[peer].median for row in self.rows)
            for peer in self.rows[0].ratios
        }
