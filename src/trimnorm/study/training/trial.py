"""Run one trial and record what came of it. Every executor ends up here."""

import traceback
import warnings
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from trimnorm.common.devices import choose_device
from trimnorm.common.files import write_file
from trimnorm.common.replica import Replica
from trimnorm.datasets.workers import workers_kept
from trimnorm.errors import UserError
from trimnorm.study.store.checkpoint import weights_sha256
from trimnorm.study.store.folder import lock_folder
from trimnorm.study.store.history import NOT_METRICS
from trimnorm.study.store.records import (
    DONE,
    TRACEBACK_FILE,
    Trial,
    TrialRecord,
    load_trial,
    record_trial,
)
from trimnorm.study.training.loop import Loop
from trimnorm.study.training.runtime import describe_environment, repeatable
from trimnorm.study.training.sources import DataCheck, check_files
from trimnorm.study.training.trainer import Trainer


def run_trial(
    folder: Path,
    trial: Trial,
    *,
    device: str = "auto",
    threads: int | None = None,
    wait: bool = True,
) -> str:
    """Run or resume a trial, unless it is done, and return its status.

    If another process is running it, wait for that; or, without `wait`, return "running".
    A crash is recorded, not raised. What the user has to mend raises `UserError`.
    """
    try:
        lock = lock_folder(folder / trial.folder, wait=wait)
    except Timeout:
        return "running"
    with lock:
        record = load_trial(folder, trial)
        if record.status in DONE:
            return record.status
        try:
            return train(folder, record, Replica(choose_device(device)), threads)
        except UserError:
            raise
        except Exception as error:
            record_crash(folder, trial, error)
            return "failed"


def train(folder: Path, record: TrialRecord, replica: Replica, threads: int | None) -> str:
    """Train a trial on this rank, and return its status. The leader holds the trial's lock."""
    own_folder = folder / record.folder

    def update(**changes: object) -> None:
        nonlocal record
        record = replace(record, **changes)  # type: ignore[arg-type]
        if replica.leads:
            record_trial(folder, record)

    with (
        repeatable(replica.device, threads=threads, tf32=record.config.train.tf32),
        workers_kept(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "StepGuard skipped")  # the log and the report count them
        update(status="running", environment=describe_environment(replica), error=None)
        if replica.leads:  # what an earlier run has left, if it crashed or was killed in a save
            for path in own_folder / TRACEBACK_FILE, *own_folder.glob(".*.partial"):
                path.unlink(missing_ok=True)
        try:
            trainer = Trainer(record, replica)
        finally:  # after the imports, and also if an edit is what made them fail
            check_files(record)
        loop = Loop(trainer, own_folder, DataCheck(record, trainer.data, replica))
        journal = loop.journal
        update(steps=journal.step, total_steps=trainer.total_steps)
        loop.run()
    last = next((line for line in reversed(journal.lines) if line["kind"] == "eval"), {})
    update(
        status="diverged" if journal.diverged else "finished",
        backend=journal.backend,
        weights_sha256=weights_sha256(trainer.model),
        metrics={key: value for key, value in last.items() if key not in NOT_METRICS},
        steps=journal.step,
        seconds=round(journal.seconds, 3),
        peak_memory=journal.peak_memory,
    )
    return record.status


def record_crash(folder: Path, trial: Trial, error: Exception) -> None:
    """Record a trial as failed, with the exception's traceback beside the record."""
    write_file(folder / trial.folder / TRACEBACK_FILE, "".join(traceback.format_exception(error)))
    message = f"{type(error).__name__}: {error}"
    record_trial(folder, replace(load_trial(folder, trial), status="failed", error=message))
