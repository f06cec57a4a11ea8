"""A user's function that returns a training and a validation Dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from trimnorm.common.fingerprints import combine, digest_file, digest_files
from trimnorm.common.state import random_state_kept, seed_generators
from trimnorm.common.user_code import UserFunction
from trimnorm.datasets.batches import Data, DataInfo, Split, sample_name
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.images import walk_files
from trimnorm.datasets.streamed import Sample, StreamedSplit, stack
from trimnorm.datasets.subsets import scattered
from trimnorm.datasets.tensors import tensor_split
from trimnorm.errors import UserError

_MOST_SCANNED = 100_000


@dataclass(frozen=True)
class _Pairs:
    """Training needs no id, so one may be of any type."""

    dataset: Any
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        sample = self.dataset[int(self.indices[index])]
        if not isinstance(sample, tuple | list) or len(sample) not in (2, 3):
            size = f" of {len(sample)}" if isinstance(sample, tuple | list) else ""
            raise UserError(
                f"sample {self.indices[index]} of the data is a {type(sample).__name__}{size}; "
                "each must be (input, target) or (input, target, id)"
            )
        return sample[0], sample[1]

    def name(self, index: int) -> str:
        row = int(self.indices[index])
        return sample_name(row, [*self.dataset[row], None][2])


@dataclass(frozen=True)
class UserData:
    function: UserFunction
    path: Path | None

    def fingerprint(self) -> str:
        digests = [self.function.fingerprint()]
        if self.path is not None and self.path.is_dir():
            digests.append(digest_files(self.path, _data_files(self.path)))
        elif self.path is not None:
            digests.append(digest_file(self.path))
        return combine(*digests)

    def load(self, config: DataConfig, device: torch.device) -> Data:
        with random_state_kept():
            seed_generators(0)  # a random split must come out the same in every trial
            train_set, val_set = self._datasets(config)
            train = _Pairs(train_set, scattered(len(train_set), config.train_limit))
            if config.validate_on_train:
                val = _Pairs(train_set, train.indices[scattered(len(train), config.val_limit)])
            else:
                val = _Pairs(val_set, scattered(len(val_set), config.val_limit))
            inputs, targets = stack([train[0]])
            self._check_sample(inputs, targets, config)
            classes = _count_classes(train_set, val_set) if are_labels(targets) else None
        shape = tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None
        return Data(
            DataInfo("classification", classes, shape, len(train), len(val)),
            _split(train, device, config.workers),
            _split(val, device, config.workers),
            config,
            own_targets=targets,
            unscale=_unscale_of(train_set),
            name_of=train.name,
        )

    def _datasets(self, config: DataConfig) -> tuple[Any, Any]:
        path_argument = {} if self.path is None else {"path": self.path}
        result = self.function.call(config.args | path_argument)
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
        return result[0], result[1]

    def _check_sample(self, inputs: Any, targets: Any, config: DataConfig) -> None:
        if isinstance(targets, Mapping) and "boxes" in targets:
            raise UserError(
                f"{self.function.setting} returns boxes; give detection data as COCO JSON, "
                "with data.path alone"
            )
        if config.corrupt_fraction and not (
            isinstance(inputs, Tensor) and inputs.is_floating_point()
        ):
            raise UserError(
                "data.corrupt_fraction spoils float tensors, "
                f"but the inputs of {self.function.setting} are not; remove the key"
            )


def _data_files(folder: Path) -> list[str]:
    """Less the folders that sweeps write, which lie within when the path is "."."""
    names = list(walk_files(folder))
    homes = (name.removesuffix("study.json") for name in names if name.endswith("/study.json"))
    outputs = tuple(home for home in homes if (folder / home / ".lock").exists())
    return [name for name in names if not name.startswith(outputs)]


def _split(pairs: _Pairs, device: torch.device, workers: int | None) -> Split:
    quick = tensor_split(pairs.dataset, pairs.indices, device)
    return quick or StreamedSplit(pairs, device, workers)


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()


def _unscale_of(dataset: Any) -> Any:
    """Its own method, or that of a Dataset that it wraps, as a Subset does."""
    if hasattr(dataset, "unscale") or not hasattr(dataset, "dataset"):
        return getattr(dataset, "unscale", None)
    return _unscale_of(dataset.dataset)


def _count_classes(train: Any, val: Any) -> int | None:
    """From the `classes` that torchvision's Datasets have, or else from the largest label."""
    whole = getattr(train, "dataset", train)  # behind a Subset
    if hasattr(whole, "classes"):
        return len(whole.classes)
    if len(train) + len(val) > _MOST_SCANNED:
        return None
    return 1 + max(int(part[index][1]) for part in (train, val) for index in range(len(part)))
