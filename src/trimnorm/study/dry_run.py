"""`--dry-run`: the list of trials, and an estimate of their time from a few real steps."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.console import Console

from trimnorm.common.devices import choose_device
from trimnorm.common.names import resolve
from trimnorm.common.replica import Replica
from trimnorm.common.tables import print_line
from trimnorm.datasets import DataConfig, find_source
from trimnorm.datasets.config import check_ranges
from trimnorm.datasets.named import TORCHVISION_SETS
from trimnorm.errors import UserError
from trimnorm.models import check_model
from trimnorm.study.progress import describe
from trimnorm.study.schema import TrainConfig
from trimnorm.study.spec.identity import assign_folders, default_folder
from trimnorm.study.spec.plan import Study
from trimnorm.study.store.records import DONE, Trial, load_trial
from trimnorm.study.sweep import Options, check_options
from trimnorm.study.training.preflight import check_trial, trials_to_check
from trimnorm.study.training.runtime import repeatable
from trimnorm.study.training.trainer import Trainer

# After this long, a trial of a kind not yet timed borrows the cost per sample of one that was.
TIMING_SECONDS = 20.0
TIMED_STEPS = 5
# An evaluation is a forward pass, which is about a third of a training step.
FORWARD_SHARE = 1 / 3


@dataclass(frozen=True)
class _Pace:
    seconds_per_sample: float
    train_size: int
    val_size: int


def print_plan(study: Study, options: Options, console: Console) -> None:
    """Writes nothing and downloads no data. Data that is not here yet costs only the estimate."""
    check_options(study, replace(options, executor="local", address=None), world_size=1)
    absent = _absent_data(study)
    trials = study.trials if absent else assign_folders(study).trials
    folder = options.out or default_folder(study)
    done = [not absent and load_trial(folder, trial).status in DONE for trial in trials]
    for index, trial in enumerate(trials):
        note = " (done)" if done[index] else ""
        print(f"{index:>{len(str(len(trials)))}}  {describe(trial)}{note}", file=console.file)
    to_run = [trial for trial, is_done in zip(trials, done, strict=True) if not is_done]
    print_line(console, f"{study.name}: {len(trials)} trials, {len(to_run)} to run, in {folder}")
    if absent:
        print_line(console, f"No estimate of the time, because the data is not here yet: {absent}")
    elif to_run:
        device = choose_device(options.device)
        for trial in trials_to_check(to_run):
            check_trial(trial, device, options.threads)
        seconds = estimate_seconds(to_run, device, options.threads)
        print_line(
            console,
            f"Estimated time: about {_in_words(seconds)}, one trial at a time on this machine "
            f"({device}), from a few timed steps.",
        )


def estimate_seconds(trials: list[Trial], device: torch.device, threads: int | None) -> float:
    deadline = time.monotonic() + TIMING_SECONDS
    paces: dict[object, _Pace] = {}
    total = 0.0
    for trial in trials:
        kinds = _kinds(trial)
        if kinds[0] not in paces and (not paces or time.monotonic() < deadline):
            paces |= dict.fromkeys(kinds, _time_steps(trial, device, threads))
        pace = next(paces[kind] for kind in kinds if kind in paces)
        total += _seconds(trial.config.train, pace)
    return total


def _kinds(trial: Trial) -> list[object]:
    """What a trial's pace depends on, from all that matters down to nothing."""
    config, train = trial.config, trial.config.train
    work = config.data.uncorrupted(), config.model
    numbers = train.precision, train.activation_format, train.tf32
    step = train.batch_size, train.channels_last, numbers
    return [(work, step, config.norm.norm), (work, step), work, None]


def _time_steps(trial: Trial, device: torch.device, threads: int | None) -> _Pace:
    # Compiling, and calibrating at length, would take longer than the estimate is worth.
    train = replace(trial.config.train, compile=False, calibration_batches=1)
    quick = replace(trial, config=replace(trial.config, train=train))
    with repeatable(device, threads=threads, tf32=train.tf32):
        trainer = Trainer(quick, Replica(device))
        batches = trainer.batches(0)
        times: list[float] = []
        while len(times) <= TIMED_STEPS and sum(times[1:]) < TIMING_SECONDS / 10:
            started = time.perf_counter()
            trainer.take_step(next(batches), 0).item()
            times.append(time.perf_counter() - started)
        batches.close()
    info = trainer.data.info
    batch_size = min(train.batch_size, info.train_size)
    return _Pace(statistics.median(times[1:]) / batch_size, info.train_size, info.val_size)


def _seconds(train: TrainConfig, pace: _Pace) -> float:
    batch_size = min(train.batch_size, pace.train_size)
    steps_per_epoch = pace.train_size // batch_size
    steps = train.total_steps(steps_per_epoch)
    periodic = math.ceil(steps / steps_per_epoch / train.eval_every) if train.eval_every else 1
    evaluations = periodic + sum(step < steps for step in train.eval_at)
    samples = steps * batch_size + evaluations * pace.val_size * FORWARD_SHARE
    return samples * pace.seconds_per_sample


def _absent_data(study: Study) -> str | None:
    """Why some data cannot be read yet. Any other mistake in [data] or [model] is raised."""
    reasons = []
    for data, model in dict.fromkeys((t.config.data, t.config.model) for t in study.trials):
        check_model(model, study.base)
        reasons.append(_why_absent(data, study.base))
    return next(filter(None, reasons), None)


def _why_absent(config: DataConfig, base: Path) -> str | None:
    check_ranges(config)
    try:
        find_source(replace(config, download=False), base)
    except UserError as error:
        if config.name in TORCHVISION_SETS:
            return f"the sweep will download {config.name}" if config.download else str(error)
        if config.name is None and config.path and not resolve(config.path, base).exists():
            return str(error)
        raise
    return None


def _in_words(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
