"""Runs one trial and records what came of it. Every executor ends up here."""

import traceback
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from trimnorm.common.devices import choose_device
from trimnorm.common.replica import Replica
from trimnorm.datasets.workers import workers_kept
from trimnorm.errors import UserError
from trimnorm.study.store.checkpoint import load_checkpoint, weights_sha256
from trimnorm.study.store.folder import record_trial, trial_lock, write_atomically
from trimnorm.study.store.journal import rewrite_lines
from trimnorm.study.store.records import DONE, Trial, TrialRecord, load_trial
from trimnorm.study.training.imports import imported_files
from trimnorm.study.training.loop import Loop
from trimnorm.study.training.runtime import describe_environment, repeatable
from trimnorm.study.training.sources import Sources
from trimnorm.study.training.trainer import Trainer

TRACEBACK_FILE = "traceback.txt"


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
        lock = trial_lock(folder, trial, wait=wait)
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
    """The trial itself, on every rank. The leader holds its lock."""

    def note(record: TrialRecord) -> TrialRecord:
        if replica.leads:
            record_trial(folder, record)
        return record

    with repeatable(replica.device, threads=threads, tf32=record.config.train.tf32), workers_kept():
        record = replace(record, environment=describe_environment(replica), error=None)
        record = note(replace(record, status="running"))
        if replica.leads:
            (folder / record.folder / TRACEBACK_FILE).unlink(missing_ok=True)  # an earlier run's
        trainer = Trainer(record, replica)
        loop = Loop(trainer, folder / record.folder, Sources(record, trainer.data, replica))
        journal = loop.journal
        # A trial that goes on has learnt from the files as they were.
        imports = imported_files(record) | (record.imports if journal.step else {})
        record = replace(record, steps=journal.step, total_steps=trainer.total_steps)
        record = note(replace(record, imports=imports))
        loop.run()
    outcome = replace(
        record,
        status="diverged" if journal.diverged else "finished",
        backend=journal.backend,
        weights_sha256=weights_sha256(trainer.model),
        metrics=journal.final_metrics(),
        steps=journal.step,
        seconds=round(journal.seconds, 3),
    )
    return note(outcome).status


def restore_history(folder: Path, record: TrialRecord) -> None:
    """Write a done trial's metrics.jsonl again from its checkpoint, if it lacks its last line."""
    last = record.history[-1] if record.history else {}
    if (last.get("kind"), last.get("step")) != ("eval", record.steps):
        with trial_lock(folder, record):
            if checkpoint := load_checkpoint(folder / record.folder):
                rewrite_lines(folder / record.folder, checkpoint["journal"]["lines"])


def record_crash(folder: Path, trial: Trial, error: Exception) -> None:
    report = "".join(traceback.format_exception(error))
    write_atomically(folder / trial.folder / TRACEBACK_FILE, report.encode(errors="replace"))
    message = f"{type(error).__name__}: {error}"
    record_trial(folder, replace(load_trial(folder, trial), status="failed", error=message))
