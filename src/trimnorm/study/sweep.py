"""`trimnorm sweep`: plan the trials, run those that are not done, and report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from rich.console import Console

from trimnorm.common.devices import choose_device
from trimnorm.common.replica import Replica
from trimnorm.common.tables import print_line
from trimnorm.errors import UserError
from trimnorm.study.executors import local, torchrun
from trimnorm.study.progress import show_progress
from trimnorm.study.reporting.notes import notes
from trimnorm.study.reporting.summary import CSV_FILE, JSON_FILE, REPORT_FILE, write_outputs
from trimnorm.study.reporting.terminal import print_results
from trimnorm.study.spec.identity import assign_folders, default_folder
from trimnorm.study.spec.plan import Study
from trimnorm.study.store import records, tensorboard
from trimnorm.study.store.folder import study_lock, write_versioned
from trimnorm.study.store.records import Trial
from trimnorm.study.training.preflight import check_judged
from trimnorm.study.training.signals import Stopped, stop_at_once
from trimnorm.study.training.trial import TRACEBACK_FILE, restore_history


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
    """Returns the command's exit code: 1 if a trial failed, 128 + the signal if interrupted."""
    world_size = torchrun.launched_world_size()
    check_options(study, options, world_size)
    study = assign_folders(study, world_size)
    folder = options.out or default_folder(study)
    if world_size == 1:
        return _lead_alone(study, folder, options, console)
    with torchrun.joined(options.device) as replica:
        if replica.leads:
            return _lead(study, folder, options, console, replica)
        try:
            with stop_at_once():
                _execute(folder, [], options, replica)
        except Stopped as stop:
            return stop.exit_code
        return 0


def check_options(study: Study, options: Options, world_size: int) -> None:
    count = len(study.trials)
    if options.trial_index is not None and not 0 <= options.trial_index < count:
        raise UserError(
            f"--trial-index must be from 0 to {count - 1} in this study, got "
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
    if options.tensorboard:
        tensorboard.require()
    if options.executor == "ray":
        if world_size > 1 or options.workers is not None:
            raise UserError("--executor ray does not go with --workers or torchrun")
        from trimnorm.study.executors import ray

        ray.check(options.address)
    elif options.address is not None:
        raise UserError("--address names a Ray cluster; add --executor ray")
    else:
        choose_device(options.device)


def _lead_alone(study: Study, folder: Path, options: Options, console: Console) -> int:
    """A user's function may fill data.path, as with a download, when the first trial calls it."""
    try:
        return _lead(study, folder, options, console, None)
    except UserError:
        begun = any((folder / t.folder / records.CHECKPOINT_FILE).exists() for t in study.trials)
        if begun or (renamed := assign_folders(study)) == study:
            raise
    print_line(console, "The study's files changed before a trial had saved; starting over.")
    return _lead(renamed, folder, options, console, None)


def _lead(
    study: Study, folder: Path, options: Options, console: Console, replica: Replica | None
) -> int:
    index = options.trial_index
    # Arms that override a varied key can share a trial.
    mine = {t.folder: t for t in (study.trials if index is None else [study.trials[index]])}
    _check_folder(folder)
    to_run = _still_to_run(folder, list(mine.values()))
    with study_lock(folder):
        _store(folder, study)
    if options.tensorboard:
        waiting = {trial.folder for trial in to_run}
        tensorboard.begin(folder, [t for t in mine.values() if t.folder not in waiting])
    print_line(console, f"{study.name}: {len(to_run)} of {len(mine)} trials to run, in {folder}")
    if earlier := _earlier_trials(folder, study):
        print_line(
            console,
            f"The folder also holds trials of other settings, data or code ({earlier}). They are "
            "kept, but left out of the report; their own study brings them back.",
        )

    exit_code = 0
    try:
        with stop_at_once(), show_progress(folder, to_run, console):
            _execute(folder, to_run, options, replica)
    except Stopped as stop:
        print_line(console, "Stopped. The same command goes on from here.")
        exit_code = stop.exit_code
    finally:
        with study_lock(folder):
            _store(folder, study)  # a sweep of other settings may have stored its own since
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
        if (traceback := folder / failed[0].folder / TRACEBACK_FILE).exists():
            print_line(console, f"The first one's traceback: {traceback}")
    print_line(console, f"Report: {folder / REPORT_FILE}")
    return exit_code or int(bool(failed))


def _execute(
    folder: Path, trials: Sequence[Trial], options: Options, replica: Replica | None
) -> None:
    # The bits depend on the thread count, so every executor gets the same default.
    threads = options.threads or max(1, torch.get_num_threads() // (options.workers or 1))
    if replica is not None:
        torchrun.run(folder, trials, replica=replica, threads=threads)
    elif options.executor == "ray":
        from trimnorm.study.executors import ray

        local.check(folder, trials, threads=threads)
        ray.run(folder, trials, address=options.address, device=options.device, threads=threads)
    elif options.workers == 0 or options.trial_index is not None:
        local.run_here(folder, trials, device=options.device, threads=threads)
    else:
        devices = local.worker_devices(options.device, options.workers)
        local.run(folder, trials, devices=devices, threads=threads)


def _check_folder(folder: Path) -> None:
    """A sweep replaces its outputs, so they must not be some other program's files."""
    if folder.is_file():
        raise UserError(f"{folder} is a file; give --out a folder")
    taken = [name for name in (REPORT_FILE, JSON_FILE, CSV_FILE) if (folder / name).exists()]
    if (
        taken
        and not (folder / records.STUDY_FILE).exists()
        and not any(folder.glob(f"*/{records.TRIAL_FILE}"))
    ):
        raise UserError(
            f"{folder} is not a study's folder, and the sweep would replace its "
            f"{' and '.join(taken)}; give --out another folder"
        )


def _store(folder: Path, study: Study) -> None:
    content = {
        "name": study.name,
        "description": study.description,
        "paper": study.paper,
        "metrics": {name: asdict(metric) for name, metric in study.metrics.items()},
        "judge_by": study.judge_by,
        "trials": [trial.to_json() for trial in study.trials],
    }
    path = folder / records.STUDY_FILE
    stored = records.read_versioned(path) if path.exists() else {}
    if any(stored.get(key) != value for key, value in content.items()):
        write_versioned(path, content)


def _still_to_run(folder: Path, trials: list[Trial]) -> list[Trial]:
    """Seed by seed, so that an unfinished study can compare its arms; earlier failures last."""
    status = {}
    for trial in trials:
        record = records.load_trial(folder, trial)
        status[trial.folder] = record.status
        if record.status == "finished":
            check_judged(trial, record.metrics)
        if record.status in records.DONE:
            restore_history(folder, record)
    waiting = [trial for trial in trials if status[trial.folder] not in records.DONE]
    return sorted(waiting, key=lambda trial: (status[trial.folder] == "failed", trial.seed))


def _earlier_trials(folder: Path, study: Study) -> int:
    present = {path.parent.name for path in folder.glob(f"*/{records.TRIAL_FILE}")}
    return len(present - {trial.folder for trial in study.trials})
