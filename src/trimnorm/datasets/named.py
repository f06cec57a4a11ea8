"""torchvision's CIFAR and MNIST sets, downloaded only when the study asks."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from trimnorm.common.fingerprints import digest_files
from trimnorm.datasets.batches import Data
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.idx import IdxFolder
from trimnorm.datasets.images import walk_files
from trimnorm.datasets.resident import LabelledImages, resident_data
from trimnorm.errors import UserError

# Each set's class in torchvision, and the folder that it unpacks into.
TORCHVISION_SETS = {
    "mnist": ("MNIST", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}


def default_root() -> Path:
    return Path(torch.hub.get_dir()).parent / "datasets"


class TorchvisionSet:
    def __init__(self, name: str, root: Path, download: bool) -> None:
        self.name, self.root, self.download = name, root, download
        self.class_name, subfolder = TORCHVISION_SETS[name]
        self.folder = root / subfolder
        self.is_idx = "mnist" in name  # read here: torchvision cannot read the packed files
        if not download and not self.folder.is_dir():
            raise UserError(
                f"{name} is not in {root}; set data.download = true to fetch it, "
                f"or data.path to the folder that holds {subfolder}"
            )

    def fingerprint(self) -> str:
        if self.download:
            self._open(train=True)
        if self.is_idx:
            return IdxFolder(self.folder).fingerprint()
        return digest_files(self.folder, list(walk_files(self.folder)))

    def load(self, config: DataConfig, device: torch.device) -> Data:
        if self.is_idx:
            return IdxFolder(self.folder).load(config, device)
        train, val = self._open(train=True), self._open(train=False)
        return resident_data(_arrays(train), _arrays(val), len(train.classes), config, device)

    def _open(self, train: bool) -> Any:
        from torchvision import datasets

        dataset_class = getattr(datasets, self.class_name)
        try:
            if not self.download:
                return dataset_class(self.root, train=train)
            # Trials that start together must not unpack over one another.
            with FileLock(self.root / f".{self.name}.lock"):
                return dataset_class(self.root, train=train, download=True)
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot get {self.name} from {self.root}: {error}") from error


def _arrays(dataset: Any) -> LabelledImages:
    return LabelledImages(dataset.data.transpose(0, 3, 1, 2), np.asarray(dataset.targets))
