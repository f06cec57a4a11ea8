"""Writes to a study's folder. A file is replaced whole or not at all, under a lock.

The locks are the operating system's, so they end with the process that holds them.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from trimnorm.errors import UserError
from trimnorm.study.store import records
from trimnorm.study.store.records import Json, Trial, TrialRecord


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full or read-only disk is for the user to mend, and no fault of the trial."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Nothing saved earlier is harmed; "
            "once the folder can be written, the same command goes on from there"
        ) from error


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Replace a file. The caller holds the lock of the folder that it is in."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_versioned(path: Path, content: Json) -> None:
    text = json.dumps({"format_version": records.FORMAT_VERSION, **content}, indent=1)
    write_atomically(path, f"{text}\n".encode())


def study_lock(folder: Path) -> AbstractContextManager[Any]:
    """Held while the study's own files are written, never while a trial trains."""
    return _lock(folder).acquire()


def trial_lock(folder: Path, trial: Trial, *, wait: bool = True) -> AbstractContextManager[Any]:
    """Held by whoever runs the trial. Without `wait`, raises `filelock.Timeout` if it is taken."""
    return _lock(folder / trial.folder).acquire(blocking=wait)


def record_trial(folder: Path, record: TrialRecord) -> None:
    write_versioned(folder / record.folder / records.TRIAL_FILE, record.to_json())


def record_failure(folder: Path, trial: Trial, message: str) -> None:
    """Record a trial whose process died before it could do so itself."""
    with trial_lock(folder, trial):
        record = records.load_trial(folder, trial)
        if record.status not in records.DONE:
            record_trial(folder, replace(record, status="failed", error=message))


def _lock(folder: Path) -> FileLock:
    path = folder / ".lock"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
        _require_flock(folder)
    return FileLock(path)


def _require_flock(folder: Path) -> None:
    """Without it filelock waits for ever, or falls back on a lock that outlives a killed holder."""
    if sys.platform == "win32":
        return
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise UserError(
                f"cannot lock files in {folder} (flock: {error.strerror}); keep the study's folder "
                "on another file system, or mount this one with locks, as by Lustre's option flock"
            ) from error
