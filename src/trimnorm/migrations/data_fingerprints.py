"""The digest of a study's data, as the releases before 0.2 put it into their trials' names."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from trimnorm.common.fingerprints import combine
from trimnorm.datasets import DataConfig, find_source
from trimnorm.errors import UserError


def released_fingerprint(config: DataConfig, base: Path, code_digest: str = "") -> str:
    """Return that digest for the files as they are now.

    It covers the contents of at most 1,000 files in a split, and nothing that a user's function
    reads outside `data.path`.

    Args:
        code_digest: for a user's data function, the digest that those releases gave its code.
    """
    digests = [_sampled_digest(*group) for group in find_source(config, base).files()]
    if ":" in (config.name or ""):
        return combine(code_digest, *digests)
    return combine(*digests) if len(digests) > 1 else digests[0]


def _sampled_digest(folder: Path, names: Sequence[str]) -> str:
    sized, read = (names[:: max(1, math.ceil(len(names) / most))] for most in (100_000, 1000))
    digest = hashlib.sha256(os.fsencode("\0".join(names)))
    try:
        digest.update(str([os.path.getsize(folder / name) for name in sized]).encode())
        for name in read:
            with (folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()
