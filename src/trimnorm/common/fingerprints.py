"""Digests of files and of data in memory, by which a study notices that its data has changed."""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trimnorm.errors import UserError

BYTE_BUDGET = 512 * 2**20  # read of one split
_MIN_FILE_COST = 4096  # opening a file costs as much as reading this many bytes
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems


class Fingerprint(NamedTuple):
    """What a study compares to decide whether data is the same as before.

    Attributes:
        digest: changes when the data does.
        doubt: None if all of the data was read; otherwise a sentence on what was not.
    """

    digest: str
    doubt: str | None = None


def fingerprint_files(folder: Path, names: Sequence[str]) -> Fingerprint:
    """Digest the files' names and sizes, and their contents up to `BYTE_BUDGET`, smallest first.

    The other files count by their modification time. So any edit is noticed, and a copy of a set
    within the budget has the same digest.
    """
    paths = [os.path.join(folder, name) for name in names]
    try:
        stats = [os.stat(path) for path in paths]
        sizes = np.array([stat.st_size for stat in stats], np.int64)
        by_size = sizes.argsort(kind="stable")
        is_read = np.empty(len(paths), bool)
        is_read[by_size] = sizes[by_size].clip(_MIN_FILE_COST).cumsum() <= BYTE_BUDGET
        digest = hashlib.sha256(os.fsencode("\0".join(names)) + str(sizes.tolist()).encode())
        for path, stat, read in zip(paths, stats, is_read, strict=True):
            digest.update(_contents(path, stat) if read else b"%d," % stat.st_mtime_ns)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    if is_read.all():
        return Fingerprint(digest.hexdigest())
    return Fingerprint(
        digest.hexdigest(),
        f"{folder} holds more than {BYTE_BUDGET // 2**20} MiB, so {(~is_read).sum():,} of its "
        f"{len(paths):,} files were compared only by their size and time",
    )


def digest_file(path: Path) -> str:
    """Digest one file's name, size and whole contents."""
    try:
        stat = path.stat()
        header = os.fsencode(f"{path.name}[{stat.st_size}]")
        return hashlib.sha256(header + _contents(str(path), stat)).hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def digest_values(value: object) -> str:
    """Digest the arrays, tables, numbers and text in nested collections and Datasets.

    Any other object counts for nothing, and so does a Dataset's lone number, such as a counter.
    """
    digest, waiting, seen = hashlib.sha256(), [value], {}
    while waiting:
        item = waiting.pop()
        digest.update(b",")
        if isinstance(item, str | bytes | int | float | np.generic | os.PathLike):
            digest.update(ascii(item.item() if isinstance(item, np.generic) else item).encode())
        elif isinstance(item, Tensor) and item.layout != torch.strided:  # too large to make dense
            entries = item.to_sparse().coalesce()
            waiting += [*item.shape, entries.indices(), entries.values()]
        elif isinstance(item, Tensor):
            digest.update(f"{item.dtype}{tuple(item.shape)}".encode())
            flat = item.detach().cpu().contiguous().view(-1)
            digest.update(flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data)
        elif isinstance(item, np.memmap) and item.filename:
            file = Path(item.filename)
            digest.update(fingerprint_files(file.parent, [file.name]).digest.encode())
        elif isinstance(item, np.ndarray) and item.dtype.hasobject:
            waiting.append(item.tolist())
        elif isinstance(item, np.ndarray):
            digest.update(f"{item.dtype}{item.shape}".encode())
            digest.update(item.ravel().view(np.uint8).data)
        elif id(item) not in seen and not isinstance(item, type):  # it may refer to itself
            seen[id(item)] = item
            if isinstance(item, Mapping):
                waiting += item.items()
            elif isinstance(item, tuple | list):
                waiting += item
            elif hasattr(item, "to_numpy"):  # a data frame
                waiting.append(item.to_numpy())
            elif isinstance(item, Dataset) or hasattr(item, "__getitem__"):
                held = getattr(item, "__dict__", {}).values()
                waiting += [x for x in held if not isinstance(x, str | int | float | os.PathLike)]
    return digest.hexdigest()


def combine(*digests: str) -> str:
    """Return one digest that stands for several."""
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _contents(path: str, stat: os.stat_result) -> bytes:
    """A file's digest. Each trial asks again, so it is remembered until the file is touched."""
    if time.time_ns() - stat.st_ctime_ns < _CLOCK_TICK_NS:  # another edit might leave these times
        return _read.__wrapped__(path)
    return _read(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=2 * BYTE_BUDGET // _MIN_FILE_COST)
def _read(path: str, *version: int) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
