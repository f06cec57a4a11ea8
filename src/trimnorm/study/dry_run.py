"""`--dry-run`: list a study's trials, and estimate their time from a few real steps."""

import math
import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console

from trimnorm.common.devices import choose_device
from trimnorm.common.names import resolve
from trimnorm.common.tables import print_line
from trimnorm.datasets import DataConfig, find_source
from trimnorm.datasets.named import TORCHVISION_SETS
from trimnorm.errors import UserError
from trimnorm.models import check_model
from trimnorm.study.progress import describe
from trimnorm.study.spec.plan import Study
from trimnorm.study.store.records import DONE, Trial, load_trial
from trimnorm.study.sweep import Options, assign, check_options, describe_reuse
from trimnorm.study.training.preflight import check_trial, quick_trainer, trials_to_check
from trimnorm.study.training.runtime import repeatable

# After this long, a trial of a kind not yet timed borrows the cost per sample of one that was.
TIMING_SECONDS = 20.0
TIMED_STEPS = 5
# An evaluation is a forward pass, which is about a third of a training step.
FORWARD_SHARE = 1 / 3


class _Pace(NamedTuple):
    seconds_per_sample: float
    train_size: int
    val_size: int


def print_plan(study: Study, options: Options, console: Console) -> None:
    """List the trials and estimate their time, without writing or downloading anything."""
    check_options(study, replace(options, executor="local", address=None), world_size=1)
    folder, absent = options.out or study.default_folder, None
    for data, model in dict.fromkeys((t.config.data, t.config.model) for t in study.trials):
        check_model(model, study.base)
        absent = _why_absent(data, study.base) or absent

    trials, done, notes = study.trials, set(), []
    if not absent:
        assigned = assign(study, folder)
        trials = assigned.trials
        stored = [load_trial(folder, trial) for trial in trials]
        done = {record.folder for record in stored if record.status in DONE}
        notes = describe_reuse(folder, assigned, stored)
    for index, trial in enumerate(trials):
        mark = " (done)" if trial.folder in done else ""
        print(f"{index:>{len(str(len(trials)))}}  {describe(trial)}{mark}", file=console.file)
    to_run = [trial for trial in trials if trial.folder not in done]
    print_line(console, f"{study.name}: {len(trials)} trials, {len(to_run)} to run, in {folder}")
    for note in notes:
        print_line(console, note)

    if absent:
        print_line(console, f"No estimate of the time, because the data is not here yet: {absent}")
    elif to_run:
        device = choose_device(options.device)
        for trial in trials_to_check(to_run):
            check_trial(trial, device, options.threads)
        seconds = max(2, _estimate_seconds(to_run, device, options.threads))
        units = ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
        unit, length = next((unit, length) for unit, length in units if seconds >= 1.5 * length)
        print_line(
            console,
            f"Estimated time: about {seconds / length:,.0f} {unit}, one trial at a time on this "
            f"machine ({device}), from a few timed steps.",
        )


def _estimate_seconds(trials: list[Trial], device: torch.device, threads: int | None) -> float:
    deadline = time.monotonic() + TIMING_SECONDS
    paces: dict[object, _Pace] = {}
    total = 0.0
    for trial in trials:
        config, train = trial.config, trial.config.train
        # What a trial's pace depends on, from all that matters down to nothing.
        work = config.data.uncorrupted(), config.model
        numbers = train.precision, train.activation_format, train.tf32, train.compress
        step = train.batch_size, train.channels_last, numbers
        kinds = [(work, step, config.norm.norm), (work, step), work, None]
        if kinds[0] not in paces and (not paces or time.monotonic() < deadline):
            paces |= dict.fromkeys(kinds, _time_steps(trial, device, threads))
        pace = next(paces[kind] for kind in kinds if kind in paces)

        batch_size = min(train.batch_size, pace.train_size)
        steps_per_epoch = pace.train_size // batch_size
        steps = train.total_steps(steps_per_epoch)
        periodic = math.ceil(steps / steps_per_epoch / train.eval_every) if train.eval_every else 1
        evaluations = periodic + sum(step < steps for step in train.eval_at)
        samples = steps * batch_size + evaluations * pace.val_size * FORWARD_SHARE
        total += samples * pace.seconds_per_sample
    return total


def _time_steps(trial: Trial, device: torch.device, threads: int | None) -> _Pace:
    train = trial.config.train
    with repeatable(device, threads=threads, tf32=train.tf32):
        trainer = quick_trainer(trial, device)
        times: list[float] = []  # the first includes what is done only once
        with closing(trainer.batches(0)) as batches:
            while len(times) <= TIMED_STEPS and sum(times[1:]) < TIMING_SECONDS / 10:
                started = time.perf_counter()
                trainer.take_step(next(batches), 0).item()
                times.append(time.perf_counter() - started)
    info = trainer.data.info
    batch_size = min(train.batch_size, info.train_size)
    return _Pace(statistics.median(times[1:]) / batch_size, info.train_size, info.val_size)


def _why_absent(config: DataConfig, base: Path) -> str | None:
    """Return why some data cannot be read yet. Any other mistake in [data] is raised."""
    try:
        find_source(replace(config, download=False), base)
    except UserError as error:
        if config.name in TORCHVISION_SETS:
            return f"the sweep will download {config.name}" if config.download else str(error)
        if config.name is None and config.path and not resolve(config.path, base).exists():
            return str(error)
        raise
    return None
