"""A loaded data set, and which of its samples make each batch.

The order, the augmentation and the corruption of a sample depend on the seed, the epoch and its
index alone. So every arm sees the same data, an epoch can start at any step, and the ranks
together hold the batch that one process would.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Literal, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor

from trimnorm.common.batches import Batch
from trimnorm.common.fingerprints import Fingerprint, combine, fingerprint_files
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.transforms import Preprocessing
from trimnorm.errors import UserError

SENTINEL = -9999.0  # a common mark for a missing reading

TaskKind = Literal["classification", "detection"]  # whole samples are labelled, or their objects
Plan = Sequence[np.ndarray]  # the indices of each batch's samples


@dataclass(frozen=True)
class DataInfo:
    """What a model needs to know of its data. `shape` is one input's, None where it varies."""

    task: TaskKind
    classes: int | None
    shape: tuple[int, ...] | None
    train_size: int
    val_size: int


class Split(Protocol):
    """The training or the validation samples."""

    def __len__(self) -> int: ...

    def batches(self, plan: Plan, seeds: np.ndarray | None) -> Iterator[Batch]:
        """Yield a new batch for each entry of the plan. `seeds[i]` augments sample i."""


class Source(ABC):
    """Data that a [data] table names. Making one checks what it can without reading samples."""

    @abstractmethod
    def files(self) -> list[tuple[Path, list[str]]]:
        """Return the files that the data comes from, as folders with the names within each."""

    @abstractmethod
    def load(self, device: torch.device) -> "Data":
        """Return the data without faults, with its batches on `device`."""

    def fingerprint(self) -> Fingerprint:
        """Return the fingerprint of the data as it is now."""
        parts = [fingerprint_files(*group) for group in self.files()]
        doubt = next((part.doubt for part in parts if part.doubt), None)
        digests = [part.digest for part in parts]
        return Fingerprint(digests[0] if len(parts) == 1 else combine(*digests), doubt)


class _Draw(IntEnum):
    ORDER = 0
    AUGMENTATION = 1
    CORRUPTION = 2
    PLACE = 3  # of a fault within its sample


def _generator(draw: _Draw, seed: int, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(draw, epoch)))


def in_batches(indices: np.ndarray, size: int) -> Plan:
    """Cut `indices` into batches of `size`. The last may be smaller."""
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def balanced(labels: np.ndarray, limit: int | None) -> np.ndarray:
    """Pick `limit` indices, sorted: the first of each class, then the second, and so on."""
    by_class = np.argsort(labels, kind="stable")
    sorted_labels = labels[by_class]
    place_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.sort(by_class[np.argsort(place_in_class, kind="stable")[:limit]])


def scattered(count: int, limit: int | None) -> np.ndarray:
    """Pick `limit` indices, sorted, from all over a split that has no labels to balance."""
    # Unlike NumPy's newer generators, RandomState gives the same numbers in every version.
    return np.sort(np.random.RandomState(0).permutation(count)[:limit])


def are_labels(targets: object) -> TypeGuard[Tensor]:
    """Whether a batch's targets are one integer for each sample."""
    return isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()


def sample_name(row: int, own_id: object = None) -> str:
    """Return the id that the user gave a sample, or else its row."""
    if own_id is None:
        return f"row {row}"
    return str(own_id.item() if isinstance(own_id, Tensor) and not own_id.ndim else own_id)


@dataclass(frozen=True)
class Data:
    """A loaded data set. Every `batch_size` is global: the sum over the ranks.

    Attributes:
        preprocessing: how a validation image becomes an input; None for COCO or a user's data.
        example: of a user's data, a batch of its first sample.
        unscale: a user's function from an input to what it was before its preprocessing.
        name_of: from a training sample's index to its file, id or row.
        fingerprint: returns that of what a trial reads, by reading again where data is streamed.
        drops_corrupted: whether training leaves out the corrupted samples.
        clip_range: the lowest and highest value of each channel, which faults are clipped to.
    """

    info: DataInfo
    train: Split
    val: Split
    config: DataConfig
    preprocessing: Preprocessing | None = None
    example: Batch | None = None
    unscale: Callable[[Tensor], Tensor] | None = None
    name_of: Callable[[int], str] = sample_name
    fingerprint: Callable[[], Fingerprint] = lambda: Fingerprint("")
    drops_corrupted: bool = False
    clip_range: tuple[Tensor, Tensor] | None = None

    def corrupted(self, config: DataConfig) -> "Data":
        """Return the same samples with the faults that `config` asks for, if they can have them."""
        inputs, targets, _ = self.example or Batch(None)
        if config.corrupt_kind == "wrong_label":
            possible = self.info.task == "classification" and (self.info.classes or 0) > 1
            needs = "integer labels of two or more known classes"
        elif config.corrupts_targets:
            possible = isinstance(targets, Tensor) and targets.is_floating_point()
            needs = 'targets that are float tensors; for classes use "wrong_label"'
        else:
            possible = inputs is None or (isinstance(inputs, Tensor) and inputs.is_floating_point())
            needs = "inputs that are float tensors"
        if config.corrupt_fraction and not possible:
            raise UserError(
                f'data.corrupt_kind "{config.corrupt_kind}" does not suit this data; '
                f"it needs {needs}"
            )
        return replace(self, config=config)

    def without_corrupted(self) -> "Data":
        """Return the data as if someone had found and removed every corrupted sample."""
        if len(self.train) - self._corrupted_count < min(2, len(self.train)):
            raise UserError(
                f"data.corrupt_fraction = {self.config.corrupt_fraction:g} leaves fewer than two "
                "sound samples for drop_corrupted or update_bn; lower it"
            )
        return replace(self, drops_corrupted=True)

    def clipped(self) -> "Data":
        """Return the data as if someone had clipped each channel or column to its sound range."""
        if not self._corrupted_count or self.config.corrupts_targets:
            return self
        low, high = torch.tensor(math.inf), torch.tensor(-math.inf)
        for batch in self.train.batches(in_batches(np.arange(len(self.train)), 64), None):
            for values in map(_by_channel, batch.inputs):
                low = low.minimum(values.nan_to_num(math.inf).amin(1, keepdim=True))
                high = high.maximum(values.nan_to_num(-math.inf).amax(1, keepdim=True))
        return replace(self, clip_range=(low, high))

    def steps_per_epoch(self, batch_size: int, world_size: int = 1) -> int:
        """Count full batches only, so that no norm takes statistics from a few leftover samples."""
        return self._epoch_shape(batch_size, world_size)[0]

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
        """Yield this rank's share of each of the epoch's batches, from step `start` on."""
        count = len(self.train)
        steps, size = self._epoch_shape(batch_size, world_size)
        order = _generator(_Draw.ORDER, seed, epoch).permutation(count)
        if self.drops_corrupted:
            order = order[~self._is_corrupted(seed)[order]]
        plan = list(order[: steps * size].reshape(steps, world_size, -1)[start:, rank])
        seeds = _generator(_Draw.AUGMENTATION, seed, epoch).integers(2**32, size=count)
        yield from self.with_faults(plan, seed, seeds)

    def val_batches(
        self, batch_size: int, *, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Yield each sample on exactly one rank, so ranks may get different numbers of batches."""
        shard = np.array_split(np.arange(len(self.val)), world_size)[rank]
        return self.val.batches(in_batches(shard, max(1, batch_size // world_size)), None)

    def with_faults(
        self, plan: Plan, seed: int, seeds: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Yield training batches as `Split.batches` does, with the faults that `seed` plants."""
        if not self._corrupted_count:
            yield from self.train.batches(plan, seeds)
            return
        is_corrupted = self._is_corrupted(seed)
        places = _generator(_Draw.PLACE, seed).random(len(self.train))
        for indices, batch in zip(plan, self.train.batches(plan, seeds), strict=True):
            part = batch.targets if self.config.corrupts_targets else batch.inputs
            for row in np.flatnonzero(is_corrupted[indices]).tolist():
                part[row].copy_(self._with_fault(part[row], places[indices[row]]))
            yield batch

    def _with_fault(self, sample: Tensor, place: float) -> Tensor:
        """One input or target, corrupted. `place`, from 0 up to 1, picks the value or the class."""
        kind = self.config.corrupt_kind
        if kind == "wrong_label":
            classes = self.info.classes or 0
            return (sample.long() + 1 + int(place * (classes - 1))) % classes
        if kind == "scaled":
            faulty = sample * self.config.corrupt_scale
        elif kind == "unscaled" and self.unscale:
            faulty = self.unscale(sample)
        elif kind == "unscaled":
            faulty = 255 * (self.preprocessing.to_pixels(sample) if self.preprocessing else sample)
        else:
            faulty = sample.flatten().clone()
            faulty[int(place * len(faulty))] = SENTINEL if "sentinel" in kind else math.nan
            faulty = faulty.view(sample.shape)
        if self.clip_range:
            return _by_channel(faulty).clamp(*self.clip_range).view(sample.shape)
        return faulty

    @property
    def _corrupted_count(self) -> int:
        fraction = self.config.corrupt_fraction
        return max(1, round(fraction * len(self.train))) if fraction else 0

    def _is_corrupted(self, seed: int) -> np.ndarray:
        flags = np.zeros(len(self.train), dtype=bool)
        order = _generator(_Draw.CORRUPTION, seed).permutation(len(flags))
        flags[order[: self._corrupted_count]] = True
        return flags

    def _epoch_shape(self, batch_size: int, world_size: int) -> tuple[int, int]:
        """The steps in an epoch, and the samples in each. A small set is one batch."""
        count = len(self.train) - (self._corrupted_count if self.drops_corrupted else 0)
        if batch_size % world_size:
            raise UserError(
                f"train.batch_size is {batch_size}, which {world_size} ranks cannot share evenly; "
                f"use a multiple of {world_size}"
            )
        if count < world_size:
            raise UserError(f"{world_size} ranks cannot share {count} training samples; use fewer")
        size = min(batch_size, count - count % world_size)
        return count // size, size


def _by_channel(sample: Tensor) -> Tensor:
    return sample.reshape(len(sample) if sample.ndim else 1, -1)
