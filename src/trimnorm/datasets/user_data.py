"""A user's function that returns a training and a validation Dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from trimnorm.common import fingerprints
from trimnorm.common.batches import Batch, named_tensors
from trimnorm.common.fingerprints import Fingerprint, combine, digest_values
from trimnorm.common.state import random_state_kept, seed_generators
from trimnorm.common.user_code import UserFunction
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import (
    Data,
    DataInfo,
    Plan,
    Source,
    are_labels,
    in_batches,
    sample_name,
    scattered,
)
from trimnorm.datasets.images import walk_files
from trimnorm.datasets.streamed import StreamedSplit, at_most_float32, stack
from trimnorm.errors import UserError

MAX_SAMPLES_READ = 100_000  # one by one, for a fingerprint or to count the classes
_BATCHES_READ_TWICE = 4
_CPU = torch.device("cpu")

UserDataset = Sequence[Sequence]  # anything with a length and an index


@contextmanager
def reproducibly() -> Iterator[None]:
    """Let a user's data function give the same bits in every process: seeded, on one thread."""
    threads = torch.get_num_threads()
    with random_state_kept():
        seed_generators(0)
        torch.cuda.manual_seed_all(0)
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@dataclass(frozen=True)
class UserSamples:
    """The chosen rows of a user's Dataset."""

    dataset: UserDataset
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        sample = self.dataset[int(self.rows[index])]
        if not isinstance(sample, tuple | list) or len(sample) not in (2, 3):
            size = f" of {len(sample)}" if isinstance(sample, tuple | list) else ""
            raise UserError(
                f"sample {self.rows[index]} of the data is a {type(sample).__name__}{size}; "
                "each must be (input, target) or (input, target, id)"
            )
        return Batch(*sample)

    def as_split(self, device: torch.device, workers: int | None) -> "TensorSplit | StreamedSplit":
        """Return these samples as a split: as tensors if the Dataset only looks them up."""
        dataset, rows = self.dataset, self.rows
        while type(dataset) is Subset:
            dataset, rows = dataset.dataset, np.asarray(dataset.indices, np.int64)[rows]
        if type(dataset).__getitem__ is TensorDataset.__getitem__:
            tensors = vars(dataset)["tensors"]
            if len(tensors) in (2, 3) and all(map(torch.is_tensor, tensors[:2])):
                return TensorSplit(tensors[:2], rows % len(dataset), device)  # rows may be negative
        return StreamedSplit(self, device, workers)


@dataclass(frozen=True)
class TensorSplit:
    """A TensorDataset, read a batch at a time: sample by sample takes longer than a small step."""

    tensors: Sequence[Tensor]
    rows: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, plan: Plan, seeds: np.ndarray | None) -> Iterator[Batch]:
        for indices in plan:
            rows = torch.from_numpy(self.rows[indices])
            parts = (tensor.index_select(0, rows.to(tensor.device)) for tensor in self.tensors)
            yield Batch(*(at_most_float32(part).to(self.device) for part in parts))


@dataclass(frozen=True)
class UserData(Source):
    """The function is called once, when its Datasets are first needed."""

    function: UserFunction
    path: Path | None
    config: DataConfig
    counts_classes: bool = True  # which may take a pass over all the samples

    @cached_property
    def datasets(self) -> Sequence[UserDataset]:
        """The training and the validation Dataset."""
        path_argument = {} if self.path is None else {"path": self.path}
        with reproducibly():
            result = self.function.call(self.config.args | path_argument)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UserError(
                f"{self.function.setting} returned a {type(result).__name__}; "
                "expected two Datasets, (train, val)"
            )
        for dataset in result:
            indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
            if not indexed or isinstance(dataset, IterableDataset) or len(dataset) == 0:
                raise UserError(
                    f"{self.function.setting} returned a {type(dataset).__name__} that is empty or "
                    "cannot be indexed; expected a Dataset with __len__ and __getitem__"
                )
        return result

    @property
    def in_memory(self) -> bool:
        """Whether the Datasets are lists or tensors, so that reading them runs no user's code."""
        return all(map(_only_looks_up, self.datasets))

    @cached_property
    def held_digest(self) -> str:
        """Of the arrays, tables and lists that the Datasets hold, unless all of them is read."""
        return digest_values([each for each in self.datasets if not _only_looks_up(each)])

    def files(self) -> list[tuple[Path, list[str]]]:
        """Return those under `path`, less the studies' own folders, which lie within "."."""
        if self.path is None:
            return []
        if not self.path.is_dir():
            return [(self.path.parent, [self.path.name])]
        names = list(walk_files(self.path))
        homes = (name.removesuffix("study.json") for name in names if name.endswith("/study.json"))
        outputs = tuple(home for home in homes if (self.path / home / ".lock").exists())
        return [(self.path, [name for name in names if not name.startswith(outputs)])]

    def fingerprint(self) -> Fingerprint:
        """Digest the samples that the Datasets yield.

        Where those are too many, or do not repeat, add what the Datasets hold and `files()`.
        """
        held = self.held_digest
        parts = [self._read_samples(samples) for samples in self._samples()]
        doubt = next((part.doubt for part in parts if part.doubt), None)
        digests = [str(self._named_classes()), *(part.digest for part in parts)]
        if doubt:
            digests += [held, super().fingerprint().digest]
        return Fingerprint(combine(*digests), doubt)

    def load(self, device: torch.device) -> Data:
        train, val = self._samples()
        with reproducibly():
            example = stack([train[0]])
            if isinstance(example.targets, Mapping) and "boxes" in example.targets:
                raise UserError(
                    f"{self.function.setting} returns boxes; give detection data as COCO JSON, "
                    "with data.path alone"
                )
            classes = None
            if are_labels(example.targets):
                classes = self._named_classes()
                few = sum(map(len, self.datasets)) <= MAX_SAMPLES_READ
                if classes is None and few and self.counts_classes:
                    labels = (each[row][1] for each in self.datasets for row in range(len(each)))
                    classes = 1 + max(map(int, labels))
        shape = tuple(example.inputs.shape[1:]) if isinstance(example.inputs, Tensor) else None
        inner = train.dataset
        while not hasattr(inner, "unscale") and hasattr(inner, "dataset"):  # as behind a Subset
            inner = inner.dataset
        return Data(
            DataInfo("classification", classes, shape, len(train), len(val)),
            train.as_split(device, self.config.workers),
            val.as_split(device, self.config.workers),
            self.config,
            example=example,
            unscale=getattr(inner, "unscale", None),
            name_of=lambda index: sample_name(int(train.rows[index]), train[index].ids),
        )

    def _samples(self) -> tuple[UserSamples, UserSamples]:
        config, (train_set, val_set) = self.config, self.datasets
        train = UserSamples(train_set, scattered(len(train_set), config.train_limit))
        if config.validate_on_train:
            return train, replace(train, rows=train.rows[scattered(len(train), config.val_limit)])
        return train, UserSamples(val_set, scattered(len(val_set), config.val_limit))

    def _named_classes(self) -> int | None:
        """The length of the list `classes`, which torchvision's Datasets have."""
        whole = getattr(self.datasets[0], "dataset", self.datasets[0])  # behind a Subset
        return len(whole.classes) if hasattr(whole, "classes") else None

    def _read_samples(self, samples: UserSamples) -> Fingerprint:
        split, setting = samples.as_split(_CPU, 0), self.function.setting
        in_memory = _only_looks_up(samples.dataset)
        # From all over the split, in case the budget ends first.
        order = np.random.RandomState(0).permutation(len(split))
        batch_size = 4096 if isinstance(split, TensorSplit) else 64
        plan = in_batches(order if in_memory else order[:MAX_SAMPLES_READ], batch_size)
        digests, spent = [], 0
        with reproducibly():
            for batch in split.batches(plan, None):
                digests.append(digest_values(batch))
                spent += sum(tensor.nbytes for _, tensor in named_tensors(batch))
                if spent > fingerprints.BYTE_BUDGET and not in_memory:
                    break
            again = split.batches(plan[: min(len(digests), _BATCHES_READ_TWICE)], None)
            if not in_memory and any(map(str.__ne__, map(digest_values, again), digests)):
                return Fingerprint(
                    str(len(split)),
                    f"{setting} yields other values each time that a sample is read, so only the "
                    "arrays and lists that its Datasets hold, and data.path, were compared",
                )
        digest, read = combine(str(len(split)), *digests), sum(map(len, plan[: len(digests)]))
        if read == len(split):
            return Fingerprint(digest)
        return Fingerprint(
            digest,
            f"{setting} is too large to read whole, so only {read:,} of {len(split):,} samples, "
            "the arrays and lists that its Datasets hold, and data.path were compared",
        )


def _only_looks_up(dataset: object) -> bool:
    if type(dataset) is Subset:
        return _only_looks_up(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_only_looks_up, dataset.datasets))
    return type(dataset) in (list, tuple, TensorDataset)
