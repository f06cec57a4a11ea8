"""The progress bar. It watches the folder, so it works the same under every executor."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from trimnorm.common.tables import print_line, printable
from trimnorm.study.store.records import ENDED, TRIAL_FILE, Trial, TrialRecord, load_trial
from trimnorm.tasks import task_of_results
from trimnorm.tasks.metrics import TRAIN_LOSS

POLL_SECONDS = 0.5


def describe(trial: Trial) -> str:
    """Name a trial in a line: its arm, its values of the study's lists, and its seed."""
    condition = [f"{key}={trial.settings[key]}" for key in trial.condition]  # an arm's own wins
    return printable(", ".join([trial.label, *condition, f"seed {trial.seed}"]))


@contextmanager
def show_progress(folder: Path, trials: Sequence[Trial], console: Console) -> Iterator[None]:
    """Show a bar on a terminal, and everywhere print a line for each trial that ends."""
    columns = (
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        watcher = _Watcher(folder, trials, bar)
        watcher.start()
        try:
            yield
        finally:
            watcher.over.set()
            watcher.join()


class _Watcher(threading.Thread):
    def __init__(self, folder: Path, trials: Sequence[Trial], bar: Progress) -> None:
        super().__init__(daemon=True)
        self.folder, self.bar, self.total = folder, bar, len(trials)
        self.task = bar.add_task("starting", total=self.total)
        self.over = threading.Event()
        # An earlier run's failure is not news: look at a trial only once its record has changed.
        self.waiting = {trial.folder: (trial, self._written_at(trial)) for trial in trials}

    def run(self) -> None:
        pause = POLL_SECONDS
        while not self.over.wait(pause):
            started = time.thread_time()
            self._look()
            # In a large study, looking must not take the processor from training.
            pause = max(POLL_SECONDS, 100 * (time.thread_time() - started))
        self._look()

    def _look(self) -> None:
        under_way = 0.0
        for trial, written_at in list(self.waiting.values()):
            if self._written_at(trial) == written_at:
                continue
            record = load_trial(self.folder, trial)
            if record.status in ENDED:
                del self.waiting[trial.folder]
                line = f"[{self.total - len(self.waiting)}/{self.total}] {_outcome(record)}"
                print_line(self.bar.console, line)
            elif record.total_steps:
                under_way += record.steps / record.total_steps
                description = f"{describe(trial)}: step {record.steps}/{record.total_steps}"
                self.bar.update(self.task, description=description)
        self.bar.update(self.task, completed=self.total - len(self.waiting) + under_way)

    def _written_at(self, trial: Trial) -> int | None:
        path = self.folder / trial.folder / TRIAL_FILE
        return path.stat().st_mtime_ns if path.exists() else None


def _outcome(record: TrialRecord) -> str:
    if record.status == "failed":
        return f"{describe(record)}: failed: {record.error or '':.300}"
    if record.status == "diverged":
        return f"{describe(record)}: diverged by step {record.steps}"
    task = task_of_results(record.metrics)
    figures = [
        f"{metric.key} {value:{'.1f' if metric.percent else '#.4g'}}"
        for metric in task.reported()
        if metric in (TRAIN_LOSS, *task.deciding) or metric.key == record.judge_by
        if (value := record.metrics.get(metric.key)) is not None
    ]
    for name in record.metric_functions:
        value = record.metrics.get(name)
        figures.append(f"{name} {'not finite' if value is None else format(value, '#.4g')}")
    mebibytes = (record.peak_memory or 0) / 2**20
    memory = f", peak {mebibytes:,.1f} MiB" if mebibytes >= 1 else ""
    return f"{describe(record)}: {', '.join(figures)} ({record.seconds:.0f} s{memory})"
