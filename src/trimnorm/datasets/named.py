"""torchvision's CIFAR and MNIST sets, downloaded only when the study asks."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from filelock import FileLock

from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, Source
from trimnorm.datasets.idx import IdxFolder
from trimnorm.datasets.images import walk_files
from trimnorm.datasets.resident import LabelledImages, resident_data
from trimnorm.errors import UserError

if TYPE_CHECKING:
    from torchvision.datasets import CIFAR10

# Each set's class in torchvision, and the folder that it unpacks into.
TORCHVISION_SETS = {
    "mnist": ("MNIST", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}


class TorchvisionSet(Source):
    """One of `TORCHVISION_SETS`, below `root`."""

    def __init__(self, name: str, root: Path, config: DataConfig) -> None:
        self.name, self.root, self.config = name, root, config
        self.class_name, subfolder = TORCHVISION_SETS[name]
        self.folder = root / subfolder
        self.is_idx = "mnist" in name  # read here: torchvision cannot read the packed files
        if not config.download and not self.folder.is_dir():
            raise UserError(
                f"{name} is not in {root}; set data.download = true to fetch it, "
                f"or data.path to the folder that holds {subfolder}"
            )

    def files(self) -> list[tuple[Path, list[str]]]:
        if self.config.download:
            self._open(train=True)
        if self.is_idx:
            return IdxFolder(self.folder, self.config).files()
        return [(self.folder, list(walk_files(self.folder)))]

    def load(self, device: torch.device) -> Data:
        if self.is_idx:
            return IdxFolder(self.folder, self.config).load(device)
        sets = self._open(train=True), self._open(train=False)
        train, val = (
            LabelledImages(x.data.transpose(0, 3, 1, 2), np.array(x.targets)) for x in sets
        )
        return resident_data(train, val, len(sets[0].classes), self.config, device)

    def _open(self, train: bool) -> "CIFAR10":
        from torchvision import datasets

        dataset_class = getattr(datasets, self.class_name)
        try:
            if not self.config.download:
                return dataset_class(self.root, train=train)
            # Trials that start together must not unpack over one another.
            with FileLock(self.root / f".{self.name}.lock"):
                return dataset_class(self.root, train=train, download=True)
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot get {self.name} from {self.root}: {error}") from error
