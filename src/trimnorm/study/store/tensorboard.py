"""The trials' metrics as TensorBoard event files, one run for each trial."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from trimnorm.errors import UserError
from trimnorm.study.store.folder import trial_lock, writing
from trimnorm.study.store.records import Json, Trial, load_trial

FOLDER = "tensorboard"  # once a study's folder has it, every trial writes there


def require() -> None:
    if find_spec("tensorboard") is None:
        raise UserError('--tensorboard needs TensorBoard: pip install "trimnorm[tensorboard]"')


def begin(folder: Path, done: Sequence[Trial]) -> None:
    """Ask the trials to come for their events, and write those of the trials that are done."""
    with writing(folder / FOLDER):
        (folder / FOLDER).mkdir(exist_ok=True)
    for trial in done:
        lines = load_trial(folder, trial).history
        with trial_lock(folder, trial), events(folder / trial.folder, lines):
            pass


@contextmanager
def events(trial_folder: Path, lines: Sequence[Json]) -> Iterator[Callable[[Json], None]]:
    """Start the trial's run afresh with these lines, and yield the way to add one.

    So the steps that a trial lost when it was killed do not show twice.
    """
    run = trial_folder.parent / FOLDER / trial_folder.name
    if not (run.parent.is_dir() and find_spec("tensorboard")):
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def add(*added: Json) -> None:
        with writing(run):
            for line in added:
                for tag, value in _scalars(line).items():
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


def _scalars(line: Json) -> dict[str, float]:
    scalars: Json = {}
    for name, value in line.items():
        if isinstance(value, dict):
            scalars |= {f"{name}/{layer}": number for layer, number in value.items()}
        elif name not in ("kind", "step", "epoch"):
            scalars[f"{line['kind']}/{name}"] = value
    return {tag: value for tag, value in scalars.items() if value is not None}
