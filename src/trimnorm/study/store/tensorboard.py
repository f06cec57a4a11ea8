"""Write the trials' metrics as TensorBoard event files, one run for each trial."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from trimnorm.study.schema import Json
from trimnorm.study.store.folder import lock_folder, writing
from trimnorm.study.store.records import Trial, load_trial

FOLDER = "tensorboard"  # once a study's folder has it, every trial writes there


def begin(folder: Path, done: Sequence[Trial]) -> None:
    """Turn event files on for a study, and write those of the trials that are already done."""
    with writing(folder / FOLDER):
        (folder / FOLDER).mkdir(exist_ok=True)
    for trial in done:
        lines = load_trial(folder, trial).history
        with lock_folder(folder / trial.folder), events(folder / trial.folder, lines):
            pass


@contextmanager
def events(trial_folder: Path, lines: Sequence[Json]) -> Iterator[Callable[[Json], None]]:
    """Start a trial's run afresh with these lines of its log, and yield a function that adds one.

    Starting afresh keeps the steps that a killed trial has lost from showing twice.
    """
    run = trial_folder.parent / FOLDER / trial_folder.name
    if not (run.parent.is_dir() and find_spec("tensorboard")):
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def add(*added: Json) -> None:
        with writing(run):
            for line in added:
                scalars: Json = {}
                for name, value in line.items():
                    if isinstance(value, dict):
                        scalars |= {f"{name}/{key}": number for key, number in value.items()}
                    elif name not in ("kind", "step", "epoch"):
                        scalars[f"{line['kind']}/{name}"] = value
                for tag, value in scalars.items():
                    if value is not None:
                        writer.add_scalar(tag, value, line["step"])
            writer.flush()

    shutil.rmtree(run, ignore_errors=True)
    with writing(run):
        writer = SummaryWriter(str(run), purge_step=0)  # for a TensorBoard that read the old file
    try:
        add(*lines)
        yield add
    finally:
        with writing(run):
            writer.close()
