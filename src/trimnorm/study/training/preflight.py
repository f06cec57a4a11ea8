"""Finds, before any training, the mistakes that show only once the data and a model are built."""

import json
from collections.abc import Sequence
from pathlib import Path
from warnings import catch_warnings

import torch

from trimnorm.datasets import DataConfig, load_data
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig, build_model
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.spec.schema import UNROUNDED
from trimnorm.study.store.records import Trial
from trimnorm.study.training.runtime import repeatable, reseed
from trimnorm.tasks.losses import build_loss


def trials_to_check(trials: Sequence[Trial]) -> list[Trial]:
    """One of each data set, model and norm, but for the first trial's: it checks itself."""
    kinds: dict[str, Trial] = {}
    for trial in trials:
        data = trial.config["data"] | {"corrupt_fraction": 0, "corrupt_scale": 0}
        norm, rounds = trial.config["norm"], trial.config["train"]["activation_format"] != UNROUNDED
        kind = json.dumps([data, trial.config["model"], norm["norm"], norm["compensate"], rounds])
        kinds.setdefault(kind, trial)
    return list(kinds.values())[1:]


def check_trial(trial: Trial, device: torch.device, threads: int) -> None:
    """Raises `UserError` only. A crash or a warning is left for the trial to meet and record."""
    base, model = Path(trial.base), ModelConfig(**trial.config["model"])
    try:
        # Loaded exactly as a trial would, since the next one may be handed this very copy.
        with repeatable(device, threads=threads, tf32=False), catch_warnings(action="ignore"):
            reseed(device, "data")
            info = load_data(DataConfig(**trial.config["data"]), base, device).info
            build_loss(model, info, base)
            make_variant(build_model(model, info, base), trial.config)
    except UserError:
        raise
    except Exception:
        return
