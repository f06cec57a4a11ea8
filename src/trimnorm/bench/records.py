"""The benchmark's results as plain records."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Setup:
    device: torch.device
    rounds: int
    batch: int


class Spread(NamedTuple):
    median: float
    low: float  # first quartile
    high: float  # third quartile


@dataclass
class Row:
    case: str
    ms: Spread  # ours
    # Our time over each peer's, paired by round.
    ratios: dict[str, Spread] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Table:
    title: str
    rows: list[Row]

    def geometric_means(self) -> dict[str, float]:
        return {
            peer: statistics.geometric_mean(row.ratios[peer].median for row in self.rows)
            for peer in self.rows[0].ratios
        }
