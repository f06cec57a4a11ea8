"""From a [data] table to the data that it names."""

from dataclasses import replace
from pathlib import Path

import torch

from trimnorm.common.fingerprints import Fingerprint
from trimnorm.common.names import existing_path, nearest, resolve
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets.coco import CocoFolder, find_annotations
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, Source, TaskKind
from trimnorm.datasets.folders import ImageFolders, subfolders
from trimnorm.datasets.idx import IdxFolder, find_idx_files
from trimnorm.datasets.named import TORCHVISION_SETS, TorchvisionSet
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.datasets.user_data import UserData
from trimnorm.errors import UserError

EMBEDDED_NAME = "fashion-mnist-small"
EMBEDDED_FOLDER = Path(__file__).with_name("fashion_mnist_small")

# Each holds only the last one used: trials mostly share their data, and two sets might not fit.
_user_sources: dict[str, UserData] = {}
_loaded: dict[tuple[str, torch.device, str], Data] = {}


def find_source(config: DataConfig, base: Path) -> Source:
    """Refuse wrong names and paths, without running a user's code or downloading anything."""
    name, path = config.name, config.path
    if name is None:
        if path is None:
            raise UserError(f'[data] needs a name or a path, such as name = "{EMBEDDED_NAME}"')
        _refuse_keys(config, "a folder", "download", "args")
        return _source_at(existing_path("data.path", path, base), config)
    if is_reference(name):
        _refuse_keys(
            config, "your own function", "download", "image_size", "augment", "orientation"
        )
        folder = None if path is None else existing_path("data.path", path, base)
        return UserData(UserFunction("data.name", name, base), folder, config)
    if name in TORCHVISION_SETS:
        _refuse_keys(config, name, "args", "orientation")
        cache = Path(torch.hub.get_dir()).parent / "datasets"
        root = cache if path is None else resolve(path, base)
        return ("mnist" in name and _idx_at(root, config)) or TorchvisionSet(name, root, config)
    if name == EMBEDDED_NAME:
        _refuse_keys(config, name, "path", "download", "args", "orientation")
        return IdxFolder(EMBEDDED_FOLDER, config)
    hint = nearest(name, [EMBEDDED_NAME, *TORCHVISION_SETS])
    if resolve(name, base).exists():
        hint = f'; for a folder, write path = "{name}"'
    raise UserError(f'data.name "{name}" is not a known data set{hint}')


def data_task(config: DataConfig, base: Path) -> TaskKind | None:
    """Return what the data is labelled for; None for a user's function, which would have to run."""
    source = find_source(config, base)
    if isinstance(source, UserData):
        return None
    return "detection" if isinstance(source, CocoFolder) else "classification"


def fingerprint_data(config: DataConfig, base: Path) -> Fingerprint:
    """Return the data's fingerprint as of now. A user's function is called afresh for it."""
    source = find_source(config, base)
    if isinstance(source, UserData):
        forget_data()
        _user_sources[repr((config.uncorrupted(), base))] = source
    return source.fingerprint()


def load_data(config: DataConfig, base: Path, device: str | torch.device = "cpu") -> Data:
    """Return the data, with its batches on `device`. Loading the same data again is cheap."""
    source, name = find_source(config, base), repr((config.uncorrupted(), base))
    if not isinstance(source, UserData):
        version = source.fingerprint().digest
    else:
        if name not in _user_sources:
            forget_data()
        source = _user_sources.setdefault(name, source)
        version = source.held_digest  # before any sample is read, which may fill a cache
    key = name, torch.device(device), version
    if key not in _loaded:
        _loaded.clear()
        data = source.load(torch.device(device))
        streamed = isinstance(data.train, StreamedSplit) or isinstance(data.val, StreamedSplit)
        if streamed and not (isinstance(source, UserData) and source.in_memory):
            _loaded[key] = replace(data, fingerprint=source.fingerprint)
        else:  # all has been read, so no later change can reach a trial
            as_loaded = source.fingerprint()
            _loaded[key] = replace(data, fingerprint=lambda: as_loaded)
    return _loaded[key].corrupted(config)


def forget_data() -> None:
    """Free the memory of the last set loaded."""
    _user_sources.clear()
    _loaded.clear()


def _source_at(path: Path, config: DataConfig) -> Source:
    is_json = path.is_file() and path.suffix.lower() == ".json"
    annotations = [path] if is_json else find_annotations(path, "train")
    if len(annotations) > 1:
        names = " and ".join(file.name for file in annotations)
        raise UserError(f"{path} has {names}; set data.path to the file to train on")
    if annotations:
        return CocoFolder(annotations[0], config)
    _refuse_keys(config, "data other than COCO", "orientation")
    if idx := _idx_at(path, config):
        return idx
    if "train" in subfolders(path):
        return ImageFolders(path, config)
    raise UserError(
        f"data.path {path} holds no data set; expected a folder with train/ and val/ (or test/), "
        "with train-images-idx3-ubyte, or with annotations/instances_train2017.json"
    )


def _idx_at(path: Path, config: DataConfig) -> IdxFolder | None:
    return next((IdxFolder(f, config) for f in (path, path / "raw") if find_idx_files(f)), None)


def _refuse_keys(config: DataConfig, source: str, *keys: str) -> None:
    for key in keys:
        if getattr(config, key) != getattr(DataConfig(), key):
            raise UserError(f"data.{key} does not apply to {source}; remove it")
