"""Which samples make each batch.

The order, the augmentation and the corruption of a sample depend on the seed, the epoch and its
index alone. So every arm sees the same data, an epoch can start at any step, and the ranks
together hold the batch that one process would.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from trimnorm._torch import tree_leaves
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.transforms import Preprocessing
from trimnorm.errors import UserError

# What the files mark: whole samples or the objects in them. `trimnorm.tasks` goes by this.
Labelling = Literal["classification", "detection"]


class Batch(NamedTuple):
    """Stacked samples; for detection, a list of images and a list of dicts."""

    inputs: Any
    targets: Any

    @property
    def size(self) -> int:
        if isinstance(self.inputs, Tensor):
            return len(self.inputs)
        if isinstance(self.targets, list) and all(isinstance(t, dict) for t in self.targets):
            return len(self.targets)
        return len(tree_leaves(self.inputs)[0])


@dataclass(frozen=True)
class DataInfo:
    """What a model needs to know of its data. `shape` is one input's, None where it varies."""

    task: Labelling
    classes: int | None
    shape: tuple[int, ...] | None
    train_size: int
    val_size: int


class Split(Protocol):
    """The training or the validation samples."""

    def __len__(self) -> int: ...

    def batches(self, plan: Sequence[np.ndarray], seeds: np.ndarray | None) -> Iterator[Batch]:
        """One batch for each array of indices. `seeds[i]` draws sample i's augmentation."""


class _Draw(IntEnum):
    ORDER = 0
    AUGMENTATION = 1
    CORRUPTION = 2


def _generator(draw: _Draw, seed: int, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(draw, epoch)))


@dataclass(frozen=True)
class Data:
    """A loaded data set. Every `batch_size` is global: the sum over the ranks."""

    info: DataInfo
    train: Split
    val: Split
    config: DataConfig
    preprocessing: Preprocessing | None = None  # None for a detector's or a user's data
    own_targets: Any = None  # for a user's data: those of a batch of its first sample

    def steps_per_epoch(self, batch_size: int, world_size: int = 1) -> int:
        """Full batches only, so that no norm takes its statistics from a few leftover samples."""
        return len(self.train) // self._train_batch_size(batch_size, world_size)

    def train_batches(
        self,
        batch_size: int,
        *,
        seed: int,
        epoch: int,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[Batch]:
        """This rank's share of each of the epoch's batches, from step `start` on."""
        count = len(self.train)
        size = self._train_batch_size(batch_size, world_size)
        order = _generator(_Draw.ORDER, seed, epoch).permutation(count)[: count - count % size]
        plan = list(order.reshape(-1, world_size, size // world_size)[start:, rank])
        seeds = _generator(_Draw.AUGMENTATION, seed, epoch).integers(2**32, size=count)
        corrupted = self._corrupted(seed)
        for indices, batch in zip(plan, self.train.batches(plan, seeds), strict=True):
            for row in np.flatnonzero(corrupted[indices]).tolist():
                batch.inputs[row].mul_(self.config.corrupt_scale)
            yield batch

    def val_batches(
        self, batch_size: int, *, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Each sample on exactly one rank, so ranks may get different numbers of batches."""
        shard = np.array_split(np.arange(len(self.val)), world_size)[rank]
        size = max(1, batch_size // world_size)
        plan = [shard[first : first + size] for first in range(0, len(shard), size)]
        return self.val.batches(plan, None)

    def _train_batch_size(self, batch_size: int, world_size: int) -> int:
        count = len(self.train)
        if batch_size % world_size:
            raise UserError(
                f"train.batch_size is {batch_size}, which {world_size} ranks cannot share evenly; "
                f"use a multiple of {world_size}"
            )
        if count < world_size:
            raise UserError(f"{world_size} ranks cannot share {count} training samples; use fewer")
        return min(batch_size, count - count % world_size)

    def _corrupted(self, seed: int) -> np.ndarray:
        """Flags the samples to multiply: the same ones in every epoch of a seed."""
        flags = np.zeros(len(self.train), dtype=bool)
        if self.config.corrupt_fraction:
            count = max(1, round(self.config.corrupt_fraction * len(flags)))
            flags[_generator(_Draw.CORRUPTION, seed).permutation(len(flags))[:count]] = True
        return flags
