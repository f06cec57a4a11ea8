"""Folders of IDX files, as MNIST and Fashion-MNIST are published."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np
import torch

from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, Source
from trimnorm.datasets.resident import LabelledImages, resident_data
from trimnorm.errors import UserError

# A set's own name may come first, as in emnist-digits-train-images-idx3-ubyte.
_FILE_NAME = re.compile(r"(\w[\w-]*-)?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?")
_PARTS = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"


def read_idx(path: Path, rank: int) -> np.ndarray:
    """Read an IDX file, packed or not, as an array of bytes with `rank` axes."""
    try:
        content = path.read_bytes()
        if content.startswith(_GZIP):  # browsers unpack these files and keep the .gz
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}; fetch it again") from error
    header = 4 + 4 * rank
    if content[:4] != _UNSIGNED_BYTES + bytes([rank]) or len(content) < header:
        raise UserError(
            f"{path} is not an IDX file of unsigned bytes of rank {rank}: "
            f"it starts with {content[:4]!r}"
        )
    shape = np.frombuffer(content, ">u4", rank, offset=4).tolist()
    if len(content) - header != math.prod(shape) or 0 in shape:
        raise UserError(
            f"{path} is damaged: its header announces the shape {shape}, "
            f"and {len(content) - header} bytes follow; fetch it again"
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def find_idx_files(folder: Path) -> dict[str, Path]:
    """Return the files by part, such as "train-images". Each may be packed, unpacked or both."""
    found: dict[str, tuple[str, Path]] = {}
    for path in sorted(folder.glob("*")):
        if (match := _FILE_NAME.fullmatch(path.name.lower())) and path.is_file():
            part = f"{match[2]}-{match[3]}".replace("test", "t10k")
            set_name, first = found.setdefault(part, (match[1], path))
            if set_name != match[1]:
                raise UserError(f"{folder} holds both {first.name} and {path.name}; keep one set")
    return {part: path for part, (_, path) in found.items()}


class IdxFolder(Source):
    """The four files of a training and a test set."""

    def __init__(self, folder: Path, config: DataConfig) -> None:
        self.paths, self.config = find_idx_files(folder), config
        for part in _PARTS:
            if part not in self.paths:
                rank = 3 if part.endswith("images") else 1
                raise UserError(f"{folder} has no {part}-idx{rank}-ubyte (or .gz)")

    def files(self) -> list[tuple[Path, list[str]]]:
        return [(self.paths[part].parent, [self.paths[part].name]) for part in _PARTS]

    def load(self, device: torch.device) -> Data:
        train, val = self.read("train"), self.read("t10k")
        if train.pixels.shape[2:] != val.pixels.shape[2:]:
            raise UserError(
                f"the images in {self.paths['t10k-images']} are {val.pixels.shape[2:]}, "
                f"but the training images are {train.pixels.shape[2:]}"
            )
        classes = int(max(train.labels.max(), val.labels.max())) + 1
        return resident_data(train, val, classes, self.config, device)

    def read(self, split: str) -> LabelledImages:
        """Read the split "train" or "t10k"."""
        images_file, labels_file = self.paths[f"{split}-images"], self.paths[f"{split}-labels"]
        pixels, labels = read_idx(images_file, 3), read_idx(labels_file, 1)
        if len(pixels) != len(labels):
            raise UserError(
                f"{images_file} has {len(pixels)} images, "
                f"but {labels_file.name} has {len(labels)} labels"
            )
        return LabelledImages(pixels[:, None], labels)
