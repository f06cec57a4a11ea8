"""A trial's trained model, from its folder alone."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from trimnorm.common.state import random_state_kept
from trimnorm.datasets import DataInfo, Preprocessing
from trimnorm.datasets.transforms import Preprocess
from trimnorm.errors import UserError
from trimnorm.models import build_model, load_pretrained
from trimnorm.models.config import RANDOM_WEIGHTS
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.store.checkpoint import load_checkpoint
from trimnorm.study.store.records import TRIAL_FILE, read_trial


def load_trained(trial_folder: Path) -> tuple[nn.Module, Preprocessing | None]:
    """At its last checkpoint, on the CPU, in eval mode. A user's model runs their code to be built.

    There is no preprocessing for a user's own data, or for detection.
    """
    checkpoint = load_checkpoint(trial_folder) if (trial_folder / TRIAL_FILE).exists() else None
    if checkpoint is None:
        raise UserError(
            f"{trial_folder} holds no trained trial; give a folder within a study's folder, "
            "once its trial has saved a checkpoint"
        )
    trial = read_trial(trial_folder)
    untrained = replace(
        trial.config.model, weights=RANDOM_WEIGHTS, backbone_weights=None, loss=None
    )
    with random_state_kept():
        model = build_model(untrained, DataInfo(**checkpoint["data_info"]), Path(trial.base))
    make_variant(model, trial.config)
    model.load_state_dict(checkpoint["model"])
    preprocessing = checkpoint["preprocessing"]
    return model.eval(), Preprocessing.from_checkpoint(preprocessing) if preprocessing else None


def load_model(model: str, weights: str | None) -> tuple[nn.Module, Preprocess]:
    """From a trial's folder or a model's name, with the way to prepare an image for it."""
    folder = Path(model)
    if not (folder / TRIAL_FILE).exists():
        if trial := min(folder.glob(f"*/{TRIAL_FILE}"), default=None):
            raise UserError(f"{model} is a whole study; name one trial, such as {trial.parent}")
        return load_pretrained(model, weights)
    if weights is not None:
        raise UserError(f"the trial {model} has its own weights; leave out --weights")
    trained, preprocess = load_trained(folder)
    if preprocess is None:
        raise UserError(
            f"the trial {model} does not say how to prepare an image, as it ran on detection or "
            "your own data; call trimnorm.inspect on its model with your own batches"
        )
    return trained, preprocess
