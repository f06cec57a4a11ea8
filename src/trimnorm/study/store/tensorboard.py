"""The trials' metrics as TensorBoard event files, one run for each trial."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from trimnorm.errors import UserError
from trimnorm.study.store.folder import writing
from trimnorm.study.store.records import Json, Trial, load_trial


def require() -> None:
    if find_spec("tensorboard") is None:
        raise UserError('--tensorboard needs TensorBoard: pip install "trimnorm[tensorboard]"')


def export(folder: Path, trials: Sequence[Trial]) -> None:
    """Written afresh from metrics.jsonl, so a resumed trial shows no step twice."""
    from torch.utils.tensorboard import SummaryWriter

    for trial in trials:
        history = load_trial(folder, trial).history
        if not history:
            continue
        run = folder / "tensorboard" / trial.folder
        shutil.rmtree(run, ignore_errors=True)
        with writing(run), SummaryWriter(str(run)) as writer:
            for line in history:
                for tag, value in _scalars(line).items():
                    writer.add_scalar(tag, value, line["step"])


def _scalars(line: Json) -> dict[str, float]:
    scalars: Json = {}
    for name, value in line.items():
        if isinstance(value, dict):
            scalars |= {f"{name}/{layer}": number for layer, number in value.items()}
        elif name not in ("kind", "step", "epoch"):
            scalars[f"{line['kind']}/{name}"] = value
    return {tag: value for tag, value in scalars.items() if value is not None}
