"""Which samples make each batch.

The order, the augmentation and the corruption of a sample depend on the seed, the epoch and its
index alone. So every arm sees the same data, an epoch can start at any step, and the ranks
together hold the batch that one process would.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from trimnorm._torch import tree_leaves
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.corruption import InputRange, Unscale, as_bytes, corrupted
from trimnorm.datasets.transforms import Preprocessing
from trimnorm.errors import UserError

# What the files mark: whole samples or the objects in them. `trimnorm.tasks` goes by this.
Labelling = Literal["classification", "detection"]

_SCANNED_AT_ONCE = 64  # samples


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


def sample_name(row: int, own_id: Any = None) -> str:
    return f"row {row}" if own_id is None else str(unwrapped(own_id))


def unwrapped(value: Any) -> Any:
    """The number in a tensor or an array of no dimensions."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


class _Draw(IntEnum):
    ORDER = 0
    AUGMENTATION = 1
    CORRUPTION = 2
    PLACE = 3  # of a fault within its sample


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
    unscale: Unscale | None = None  # for a user's data: its Dataset's method of that name
    name_of: Callable[[int], str] = sample_name  # a training sample, as its owner knows it
    drops_corrupted: bool = False
    known_range: InputRange | None = None  # that training inputs are clipped to

    def without_corrupted(self) -> "Data":
        """As if someone had found and removed every corrupted sample."""
        sound = replace(self, drops_corrupted=True)
        if sound._train_size < min(2, len(self.train)):
            raise UserError(
                f"data.corrupt_fraction = {self.config.corrupt_fraction:g} leaves fewer than two "
                "sound samples for drop_corrupted or update_bn; lower it"
            )
        return sound

    def clipped(self) -> "Data":
        """As if someone knew the range of the sound training inputs, and clipped all to it."""
        if not self._corrupted_count:
            return self
        cuts = range(_SCANNED_AT_ONCE, len(self.train), _SCANNED_AT_ONCE)
        batches = self.train.batches(np.split(np.arange(len(self.train)), cuts), None)
        return replace(self, known_range=InputRange(x for batch in batches for x in batch.inputs))

    def steps_per_epoch(self, batch_size: int, world_size: int = 1) -> int:
        """Full batches only, so that no norm takes its statistics from a few leftover samples."""
        return self._train_size // self._train_batch_size(batch_size, world_size)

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
        order = _generator(_Draw.ORDER, seed, epoch).permutation(count)
        order = order[~self._corrupted(seed)[order]] if self.drops_corrupted else order
        order = order[: len(order) - len(order) % size]
        plan = list(order.reshape(-1, world_size, size // world_size)[start:, rank])
        seeds = _generator(_Draw.AUGMENTATION, seed, epoch).integers(2**32, size=count)
        yield from self.with_faults(plan, seed, seeds)

    def with_faults(
        self, plan: Sequence[np.ndarray], seed: int, seeds: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Training batches as `Split.batches` gives them, with the faults that `seed` plants."""
        flags = self._corrupted(seed)
        places = _generator(_Draw.PLACE, seed).random(len(self.train))
        for indices, batch in zip(plan, self.train.batches(plan, seeds), strict=True):
            for row in np.flatnonzero(flags[indices]).tolist():
                self._corrupt(batch.inputs[row], places[indices[row]])
            yield batch

    def val_batches(
        self, batch_size: int, *, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Each sample on exactly one rank, so ranks may get different numbers of batches."""
        shard = np.array_split(np.arange(len(self.val)), world_size)[rank]
        size = max(1, batch_size // world_size)
        plan = [shard[first : first + size] for first in range(0, len(shard), size)]
        return self.val.batches(plan, None)

    @property
    def _train_size(self) -> int:
        return len(self.train) - self._corrupted_count * self.drops_corrupted

    @property
    def _corrupted_count(self) -> int:
        fraction = self.config.corrupt_fraction
        return max(1, round(fraction * len(self.train))) if fraction else 0

    def _train_batch_size(self, batch_size: int, world_size: int) -> int:
        count = self._train_size
        if batch_size % world_size:
            raise UserError(
                f"train.batch_size is {batch_size}, which {world_size} ranks cannot share evenly; "
                f"use a multiple of {world_size}"
            )
        if count < world_size:
            raise UserError(f"{world_size} ranks cannot share {count} training samples; use fewer")
        return min(batch_size, count - count % world_size)

    def _corrupted(self, seed: int) -> np.ndarray:
        """Flags the samples to corrupt: the same ones in every epoch of a seed."""
        flags = np.zeros(len(self.train), dtype=bool)
        if count := self._corrupted_count:
            flags[_generator(_Draw.CORRUPTION, seed).permutation(len(flags))[:count]] = True
        return flags

    def _corrupt(self, sample: Tensor, place: float) -> None:
        unscale = self.unscale or partial(as_bytes, self.preprocessing)
        spoiled = corrupted(sample, self.config, place, unscale)
        sample.copy_(self.known_range.clipped(spoiled) if self.known_range else spoiled)
