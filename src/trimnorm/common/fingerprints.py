"""A digest that notices changed files without reading a large set."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from trimnorm.errors import UserError

_MOST_SIZED = 100_000
_MOST_READ = 1_000

T = TypeVar("T")


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most `most` of the items, evenly spaced."""
    return items[:: max(1, math.ceil(len(items) / most))]


def digest_files(folder: Path, names: Sequence[str]) -> str:
    """Covers every name, and the sizes and contents of as many files as is cheap.

    Times and the folder's own place are left out, so a copy has the same digest.
    """
    digest = hashlib.sha256(os.fsencode("\0".join(names)))
    try:
        sizes = [os.path.getsize(os.path.join(folder, name)) for name in spread(names, _MOST_SIZED)]
        digest.update(str(sizes).encode())
        for name in spread(names, _MOST_READ):
            with (folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()


def digest_file(path: Path) -> str:
    return digest_files(path.parent, [path.name])


def combine(*digests: str) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()
