"""Load the model and the data that `trimnorm inspect` is given, such as a trial's own."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from trimnorm.common.devices import choose_device
from trimnorm.common.names import existing_path, resolve
from trimnorm.common.state import random_state_kept
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets import DataInfo, Preprocessing
from trimnorm.datasets.examples import Feed, from_function, from_path, from_trial
from trimnorm.errors import UserError
from trimnorm.models import build_model, load_pretrained
from trimnorm.models.config import RANDOM_WEIGHTS
from trimnorm.models.subject import Subject
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.store.checkpoint import load_checkpoint
from trimnorm.study.store.reading import FORMAT_VERSION
from trimnorm.study.store.records import TRIAL_FILE, read_trial


def load_trained(trial_folder: Path) -> tuple[nn.Module, Preprocessing | None]:
    """Return a trial's last saved model, on the CPU in eval mode, and its preprocessing.

    Building a user's model runs their code. Their own data, and COCO's, has no preprocessing.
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
    if checkpoint["format_version"] < FORMAT_VERSION:
        from trimnorm.migrations.studies import upgrade_weights

        checkpoint["model"] = upgrade_weights(checkpoint["model"], model)
    model.load_state_dict(checkpoint["model"])
    preprocessing = checkpoint["preprocessing"]
    return model.eval(), Preprocessing(**preprocessing) if preprocessing else None


def load_subject(
    name: str, weights: str | None, data: str | None, feed: Feed, device_name: str
) -> Subject:
    """Load a trial or a named model, with its inputs. Without `data`, a trial gets its own."""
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
    if data is None:
        record = read_trial(folder)
        try:
            examples = from_trial(record.config.data, Path(record.base), record.seed)
        except UserError as error:
            raise UserError(f"cannot load the trial's own data: {error}\nOr give --data") from error
    elif is_reference(data) and not resolve(data, Path()).exists():
        examples = from_function(UserFunction("--data", data, Path()))
    else:
        examples = from_path(existing_path("--data", data, Path()))
    model, preprocess = load_trained(folder) if is_trial else load_pretrained(name, weights)
    embeds = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
    feed = feed._replace(preprocess=preprocess, takes_integers=embeds)
    title = name + (" (random weights)" if weights == RANDOM_WEIGHTS else "")
    return Subject(title, model.to(device), device, examples, feed)
