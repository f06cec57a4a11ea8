"""Run a planned study: find the trials that are not done, run them, and report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console

from trimnorm.common.code_digest import note_run
from trimnorm.common.devices import choose_device
from trimnorm.common.replica import Replica
from trimnorm.common.tables import print_line
from trimnorm.common.words import count
from trimnorm.datasets.loading import forget_data
from trimnorm.errors import UserError
from trimnorm.study.arms.norms import norm_of
from trimnorm.study.executors import local, ray, torchrun
from trimnorm.study.progress import show_progress
from trimnorm.study.reporting.notes import notes
from trimnorm.study.reporting.summary import CSV_FILE, JSON_FILE, REPORT_FILE, write_outputs
from trimnorm.study.reporting.terminal import print_results
from trimnorm.study.schema import DEFAULTS, write_settings
from trimnorm.study.spec.identity import Assignment, assign_folders
from trimnorm.study.spec.plan import Study
from trimnorm.study.store import records, tensorboard
from trimnorm.study.store.checkpoint import load_checkpoint
from trimnorm.study.store.folder import lock_folder
from trimnorm.study.store.history import write_history
from trimnorm.study.store.records import Trial, TrialRecord
from trimnorm.study.training.preflight import check_judged
from trimnorm.study.training.runtime import repeatable
from trimnorm.study.training.signals import Stopped, stop_at_once


@dataclass(frozen=True)
class Options:
    """How and where to run; nothing here is part of a trial's identity."""

    out: Path | None = None
    executor: str = "local"
    address: str | None = None
    trial_index: int | None = None
    device: str = "auto"
    workers: int | None = None
    threads: int | None = None
    tensorboard: bool = False
    print_results: bool = True


def run_sweep(study: Study, options: Options, console: Console) -> int:
    """Sweep a study. Return the exit code: 1 if a trial failed, 128 + the signal if interrupted."""
    world_size = torchrun.launched_world_size()
    check_options(study, options, world_size)
    folder = options.out or study.default_folder
    if world_size == 1:
        return _lead(study, folder, options, console, None)
    with torchrun.joined(options.device) as replica:
        if replica.leads:
            return _lead(study, folder, options, console, replica)
        assign(study, None, world_size)  # the user's code may wait for every rank
        try:
            with stop_at_once():
                _execute(folder, [], options, replica)  # the leader sends the trials
        except Stopped as stop:
            return stop.exit_code
        return 0


def check_options(study: Study, options: Options, world_size: int) -> None:
    """Refuse options that do not suit the study, one another or this machine."""
    trials = len(study.trials)
    if options.trial_index is not None and not 0 <= options.trial_index < trials:
        raise UserError(
            f"--trial-index must be from 0 to {trials - 1} in this study, got "
            f"{options.trial_index}; --dry-run lists the trials"
        )
    if options.workers and (options.trial_index is not None or world_size > 1):
        raise UserError("--workers does not go with --trial-index or torchrun; leave it out")
    for batch_size in {trial.config.train.batch_size for trial in study.trials}:
        if batch_size % world_size:
            raise UserError(
                f"batch_size is {batch_size}, which {world_size} processes cannot share evenly; "
                f"use a multiple of {world_size}"
            )
    if options.tensorboard and find_spec("tensorboard") is None:
        raise UserError('--tensorboard needs TensorBoard: pip install "trimnorm[tensorboard]"')
    if options.executor == "ray":
        if world_size > 1 or options.workers is not None:
            raise UserError("--executor ray does not go with --workers or torchrun")
        ray.check(options.address)
    elif options.address is not None:
        raise UserError("--address names a Ray cluster; add --executor ray")
    else:
        choose_device(options.device)

    # A sweep replaces its outputs, so they must not be some other program's files.
    folder = options.out or study.default_folder
    if folder.is_file():
        raise UserError(f"{folder} is a file; give --out a folder")
    taken = [name for name in (REPORT_FILE, JSON_FILE, CSV_FILE) if (folder / name).exists()]
    ours = (folder / records.STUDY_FILE).exists() or any(folder.glob(f"*/{records.TRIAL_FILE}"))
    if taken and not ours:
        raise UserError(
            f"{folder} is not a study's folder, and the sweep would replace its "
            f"{' and '.join(taken)}; give --out another folder"
        )


def assign(study: Study, folder: Path | None, world_size: int = 1) -> Assignment:
    """Call `assign_folders` under a trial's settings of torch, since it runs the user's code."""
    with repeatable(torch.device("cpu"), threads=None, tf32=False):
        return assign_folders(study, folder, world_size)


def _lead(
    study: Study, folder: Path, options: Options, console: Console, replica: Replica | None
) -> int:
    """Do the whole sweep, as its only process or as the first under torchrun."""
    assigned = assign(study, folder, replica.world_size if replica else 1)
    index = options.trial_index
    chosen = assigned.trials if index is None else [assigned.trials[index]]
    mine = {trial.folder: trial for trial in chosen}  # arms can share a trial
    stored = {name: records.load_trial(folder, trial) for name, trial in mine.items()}
    for record in stored.values():
        if record.status == "finished":
            check_judged(record, record.metrics)
        last = record.history[-1] if record.history else {}
        whole = (last.get("kind"), last.get("step")) == ("eval", record.steps)
        if record.status in records.DONE and not whole:  # its checkpoint has the log too
            with lock_folder(own_folder := folder / record.folder):
                if checkpoint := load_checkpoint(own_folder):
                    write_history(own_folder / records.METRICS_FILE, checkpoint["journal"]["lines"])
    to_run = [trial for name, trial in mine.items() if stored[name].status not in records.DONE]
    # Seed by seed, so that an unfinished study can compare its arms; earlier failures last.
    to_run.sort(key=lambda trial: (stored[trial.folder].status == "failed", trial.seed))

    plan = {
        "name": study.name,
        "description": study.description,
        "paper": study.paper,
        "metrics": {name: asdict(metric) for name, metric in study.metrics.items()},
        "judge_by": study.judge_by,
        "defaults": assigned.defaults,
        "trials": [trial.to_json() for trial in assigned.trials],
    }
    with lock_folder(folder):
        for path in folder.glob(".*.partial"):  # of a sweep that was killed as it wrote
            path.unlink(missing_ok=True)
        if assigned.unrecorded:
            from trimnorm.migrations.studies import record_sources

            record_sources(folder, assigned.unrecorded)
        # The last plan's figures must not outlive it, even if this sweep is killed.
        if records.write_study(folder, plan) and to_run and (folder / JSON_FILE).exists():
            write_outputs(folder)
    if options.tensorboard:
        tensorboard.begin(folder, [r for r in stored.values() if r.status in records.DONE])
    print_line(console, f"{study.name}: {len(to_run)} of {len(mine)} trials to run, in {folder}")
    reuse_notes = describe_reuse(folder, assigned, list(stored.values()))
    for note in reuse_notes:
        print_line(console, note)

    exit_code = 0
    try:
        with stop_at_once(), show_progress(folder, to_run, console):
            _execute(folder, to_run, options, replica)
    except Stopped as stop:
        print_line(console, "Stopped. The same command goes on from here.")
        exit_code = stop.exit_code
    finally:
        note_run(assigned.codes)
        with lock_folder(folder):
            records.write_study(folder, plan)  # a sweep of other settings may have stored its own
            summary = write_outputs(folder)

    if options.print_results and index is None and not exit_code:
        print_results(summary, console)
    for note in notes(summary):
        print_line(console, note)
    failed = [trial for trial in to_run if records.load_trial(folder, trial).status == "failed"]
    if failed:
        print_line(
            console, f"{len(failed)} of the trials failed; the same command tries them again."
        )
        if (traceback := folder / failed[0].folder / records.TRACEBACK_FILE).exists():
            print_line(console, f"The first one's traceback: {traceback}")
    print_line(console, f"Report: {folder / REPORT_FILE}")
    return exit_code or int(bool(failed))


def describe_reuse(folder: Path, assigned: Assignment, stored: Sequence[TrialRecord]) -> list[str]:
    """Say what a user should know of the earlier work in a study's folder."""
    lines = []
    present = {path.parent.name for path in folder.glob(f"*/{records.TRIAL_FILE}")}
    if others := present - {trial.folder for trial in assigned.trials}:
        lines.append(
            f"The folder also holds trials of other settings, data or code ({len(others)}). They "
            "are kept, but left out of the report."
        )
    older = {
        key: value
        for key, value in assigned.defaults.items()
        if value != DEFAULTS[key]
        if any(norm_of(t.config.norm.norm).reads(key) and key not in t.settings for t in stored)
    }
    if older:
        lines.append(f"This study keeps the default that it began with: {write_settings(older)}.")
    reused = Counter(assigned.doubts.get(record.folder) for record in stored if record.steps)
    lines += (
        f"Reusing {count(trials, 'trial')}, although a change could have gone unnoticed: {doubt}. "
        f"To start afresh, delete {folder} or give another --out."
        for doubt, trials in reused.items()
        if doubt
    )
    return lines


def _execute(
    folder: Path, trials: Sequence[Trial], options: Options, replica: Replica | None
) -> None:
    # The bits depend on the thread count, so every executor gets the same default.
    threads = options.threads or max(1, torch.get_num_threads() // (options.workers or 1))
    if replica is not None:
        torchrun.run(folder, trials, replica=replica, threads=threads)
    elif options.workers == 0 or (options.executor != "ray" and options.trial_index is not None):
        local.run_here(folder, trials, device=options.device, threads=threads)
    elif options.executor == "ray":
        forget_data()  # other processes load their own
        local.run(folder, trials, devices=["cpu"], threads=threads, check_only=True)
        ray.run(
            folder, trials, address=options.address, device=options.device, threads=options.threads
        )
    else:
        forget_data()
        devices = local.worker_devices(options.device, options.workers)
        local.run(folder, trials, devices=devices, threads=threads)
