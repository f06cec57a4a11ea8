"""A trial's trained model, from its folder alone, and what else `trimnorm inspect` may be given."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from trimnorm.common.devices import choose_device
from trimnorm.common.names import existing_path, resolve
from trimnorm.common.state import random_state_kept
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets import DataInfo, Preprocessing, load_data
from trimnorm.datasets.examples import Examples, Feed, from_path, from_study
from trimnorm.datasets.user_examples import from_function
from trimnorm.errors import UserError
from trimnorm.models import build_model, load_pretrained
from trimnorm.models.config import RANDOM_WEIGHTS
from trimnorm.models.subject import Subject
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
    make_variant(model, trial.config, base=Path(trial.base))
    model.load_state_dict(checkpoint["model"])
    preprocessing = checkpoint["preprocessing"]
    return model.eval(), Preprocessing.from_checkpoint(preprocessing) if preprocessing else None


def load_subject(
    name: str, weights: str | None, data: str | None, feed: Feed, device_name: str
) -> Subject:
    """From a trial's folder or a model's name. Without `data`, a trial gets its own."""
    folder, device = Path(name), choose_device(device_name)
    is_trial = (folder / TRIAL_FILE).exists()
    if not is_trial and (trial := min(folder.glob(f"*/{TRIAL_FILE}"), default=None)):
        raise UserError(f"{name} is a whole study; name one trial, such as {trial.parent}")
    if is_trial and weights is not None:
        raise UserError(f"the trial {name} has its own weights; leave out --weights")
    if data is None and not is_trial:
        raise UserError(
            "only a trial's folder brings its own data; "
            "add --data with a folder of images, a .npy file or module:function"
        )
    # Before the model, which may be a download.
    examples = _own_examples(folder) if data is None else _given_examples(data)
    model, preprocess = load_trained(folder) if is_trial else load_pretrained(name, weights)
    embeds = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
    feed = feed._replace(preprocess=preprocess, takes_integers=embeds)
    title = name + (" (random weights)" if weights == RANDOM_WEIGHTS else "")
    return Subject(title, model.to(device), device, examples, feed)


def _given_examples(data: str) -> Examples:
    if is_reference(data) and not resolve(data, Path()).exists():
        return from_function(UserFunction("--data", data, Path()))
    return from_path(existing_path("--data", data, Path()))


def _own_examples(trial_folder: Path) -> Examples:
    trial = read_trial(trial_folder)
    config = trial.config.data
    if not is_reference(config.name or ""):
        config = replace(config, augment=False)
    try:
        return from_study(load_data(config, Path(trial.base)), trial.seed)
    except UserError as error:
        raise UserError(f"cannot load the trial's own data: {error}\nOr give --data") from error
