"""The locks of a study's folder and of its trials.

They are the operating system's, so they end with the process that holds them.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock

from trimnorm.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or read-only disk as the user's to mend, and no fault of the trial."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Nothing saved earlier is harmed; "
            "once the folder can be written, the same command goes on from there"
        ) from error


def lock_folder(folder: Path, *, wait: bool = True) -> AbstractContextManager[object]:
    """Make a folder and take its lock.

    Whoever runs a trial holds that of the trial's folder. A study's own is held only to write.

    Raises:
        filelock.Timeout: without `wait`, if another process has the lock.
    """
    path = folder / ".lock"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
        if sys.platform != "win32":
            _require_flock(folder)
    return FileLock(path).acquire(blocking=wait)


def _require_flock(folder: Path) -> None:
    """Refuse a file system without flock, where filelock would hang or leave stale locks."""
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise UserError(
                f"cannot lock files in {folder} (flock: {error.strerror}); keep the study's folder "
                "on another file system, or mount this one with locks, as by Lustre's option flock"
            ) from error
