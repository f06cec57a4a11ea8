"""From a [data] table to the source that it names."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch

from trimnorm.common.names import existing_path, nearest, resolve
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets.batches import Data, Labelling
from trimnorm.datasets.coco import CocoFolder, find_annotations
from trimnorm.datasets.config import DataConfig, check_ranges
from trimnorm.datasets.folders import ImageFolders, subfolders
from trimnorm.datasets.idx import IdxFolder, find_idx_files
from trimnorm.datasets.named import TORCHVISION_SETS, TorchvisionSet, default_root
from trimnorm.datasets.user_data import UserData
from trimnorm.errors import UserError

EMBEDDED_NAME = "fashion-mnist-small"
EMBEDDED_FOLDER = Path(__file__).with_name("fashion_mnist_small")

# The last set loaded: a study's trials mostly share one, and two might not fit on the device.
_loaded: dict[str, Data] = {}


class Source(Protocol):
    """Making one checks what can be checked without reading the samples."""

    def fingerprint(self) -> str:
        """A digest that changes with the files, and stays the same when they move."""

    def load(self, config: DataConfig, device: torch.device) -> Data: ...


def data_task(config: DataConfig, base: Path) -> Labelling | None:
    """None for a user's function, which would have to run."""
    source = find_source(config, base)
    if isinstance(source, UserData):
        return None
    return "detection" if isinstance(source, CocoFolder) else "classification"


def load_data(config: DataConfig, base: Path, device: str | torch.device = "cpu") -> Data:
    """The data, with batches on `device`. Loading the same files again is cheap."""
    source = find_source(config, base)
    key = repr((config if isinstance(source, UserData) else config.uncorrupted(), base, device))
    key += source.fingerprint()
    if key not in _loaded:
        _loaded.clear()
        _loaded[key] = source.load(config, torch.device(device))
    return replace(_loaded[key], config=config)


def forget_data() -> None:
    """Free the memory of the last set loaded."""
    _loaded.clear()


def find_source(config: DataConfig, base: Path) -> Source:
    """Refuses wrong names, paths and values. Runs no user code and downloads nothing."""
    check_ranges(config)
    name = config.name
    if name is not None and is_reference(name):
        _refuse_keys(config, "your own function", "download", "image_size", "augment")
        path = None if config.path is None else existing_path("data.path", config.path, base)
        return UserData(UserFunction("data.name", name, base), path)
    if name in TORCHVISION_SETS:
        _refuse_keys(config, name, "args")
        root = default_root() if config.path is None else resolve(config.path, base)
        if "mnist" in name and (idx := _idx_at(root)):
            return idx
        return TorchvisionSet(name, root, config.download)
    if name == EMBEDDED_NAME:
        _refuse_keys(config, name, "path", "download", "args")
        return IdxFolder(EMBEDDED_FOLDER)
    if name is not None:
        hint = nearest(name, [EMBEDDED_NAME, *TORCHVISION_SETS])
        if resolve(name, base).exists():
            hint = f'; for a folder, write path = "{name}"'
        raise UserError(f'data.name "{name}" is not a known data set{hint}')
    if config.path is None:
        raise UserError(f'[data] needs a name or a path, such as name = "{EMBEDDED_NAME}"')
    _refuse_keys(config, "a folder", "download", "args")
    return _source_at(existing_path("data.path", config.path, base), config.validate_on_train)


def _source_at(path: Path, validate_on_train: bool) -> Source:
    if path.is_file() and path.suffix.lower() == ".json":
        return CocoFolder(path, validate_on_train)
    if annotations := find_annotations(path, "train"):
        if len(annotations) > 1:
            names = " and ".join(file.name for file in annotations)
            raise UserError(f"{path} has {names}; set data.path to the file to train on")
        return CocoFolder(annotations[0], validate_on_train)
    if idx := _idx_at(path):
        return idx
    if "train" in subfolders(path):
        return ImageFolders(path, validate_on_train)
    raise UserError(
        f"data.path {path} holds no data set; expected a folder with train/ and val/ (or test/), "
        "with train-images-idx3-ubyte, or with annotations/instances_train2017.json"
    )


def _idx_at(path: Path) -> IdxFolder | None:
    return next((IdxFolder(f) for f in (path, path / "raw") if find_idx_files(f)), None)


def _refuse_keys(config: DataConfig, source: str, *keys: str) -> None:
    for key in keys:
        if getattr(config, key) != getattr(DataConfig(), key):
            raise UserError(f"data.{key} does not apply to {source}; remove it")
