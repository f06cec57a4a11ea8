"""Finds, before any training, the mistakes that show only once the data and a model are built."""

from collections.abc import Sequence
from pathlib import Path
from warnings import catch_warnings

import torch

from trimnorm.datasets import load_data
from trimnorm.errors import UserError
from trimnorm.models import build_model
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.store.records import Trial
from trimnorm.study.training.runtime import repeatable, reseed
from trimnorm.tasks import build_task


def trials_to_check(trials: Sequence[Trial]) -> list[Trial]:
    """One of each data set, model and norm, but for the first trial's: it checks itself."""
    kinds: dict[object, Trial] = {}
    for trial in trials:
        config = trial.config
        arm = config.norm.norm, config.norm.compensate, config.train.rounds
        kinds.setdefault((config.data.uncorrupted(), config.model, arm), trial)
    return list(kinds.values())[1:]


def check_trial(trial: Trial, device: torch.device, threads: int) -> None:
    """Raises `UserError` only. A crash is left for the trial to meet and record."""
    base, config = Path(trial.base), trial.config
    try:
        # Loaded exactly as a trial would, since the next one may be handed this very copy.
        with repeatable(device, threads=threads, tf32=False):
            reseed(device, "data")
            data = load_data(config.data, base, device)
            with catch_warnings(action="ignore"):  # the trial builds these again, and warns then
                build_task(config.model, data, base)
                make_variant(build_model(config.model, data.info, base), config)
    except UserError:
        raise
    except Exception:
        return
