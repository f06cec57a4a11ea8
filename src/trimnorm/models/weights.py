"""Trained weights, from a file or by name. A name downloads them, once."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trimnorm.common.names import existing_path, nearest, resolve
from trimnorm.common.state import random_state_kept
from trimnorm.errors import UserError
from trimnorm.models.config import DEFAULT_WEIGHTS, TIMM_PREFIX
from trimnorm.models.zoo import import_timm, timm_name, torchvision_names

if TYPE_CHECKING:
    from torchvision.models import WeightsEnum

State = dict[str, Tensor]

_TORCHVISION_TWINS = {"vgg16": "vgg16_bn", "mask-rcnn": "maskrcnn_resnet50_fpn"}
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "module.")
_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")


def weights_file(key: str, weights: str, base: Path) -> Path | None:
    """Return the file that `weights` names, or None if it is the name of published weights."""
    if resolve(weights, base).is_file():
        return resolve(weights, base)
    if weights.startswith(TIMM_PREFIX) or not {".", "/"} & set(weights):
        return None
    raise UserError(f"{key} must be a file, but {existing_path(key, weights, base)} is a folder")


def published_weights(key: str, weights: str, model_name: str) -> "str | WeightsEnum":
    """Return timm's name for the weights, or torchvision's enum member, without a download."""
    if weights.startswith(TIMM_PREFIX):
        name, known = weights.removeprefix(TIMM_PREFIX), import_timm().list_pretrained()
        if any(name in (full, full.partition(".")[0]) for full in known):
            return name
        valid = [TIMM_PREFIX + full for full in known]
    elif model_name in _TORCHVISION_TWINS or model_name in torchvision_names():
        from torchvision.models import get_model_weights

        members = get_model_weights(_TORCHVISION_TWINS.get(model_name, model_name)).__members__
        if weights.upper() in members:
            return members[weights.upper()]
        valid = list(members)
    elif bare := timm_name(model_name):
        if weights.upper() == DEFAULT_WEIGHTS:
            return published_weights(key, TIMM_PREFIX + bare, model_name)
        tagged = import_timm().list_pretrained(bare.partition(".")[0] + ".*")
        valid = [DEFAULT_WEIGHTS, *(TIMM_PREFIX + full for full in tagged)]
    else:
        raise UserError(f'{key} is "{weights}", but {model_name} has no named weights; give a file')
    raise UserError(f'{key} "{weights}" is neither a file nor a name{nearest(weights, valid)}')


def read_weights(key: str, weights: str, model_name: str, base: Path) -> State:
    """Read the weights that the study's `key` names, from a file or by a download."""
    if file := weights_file(key, weights, base):
        return _read_file(file)
    published = published_weights(key, weights, model_name)
    try:
        # The libraries build a whole model to read its weights, which draws random numbers.
        with random_state_kept():
            if isinstance(published, str):
                return import_timm().create_model(published, pretrained=True).state_dict()
            from torchvision.models import get_model

            twin = _TORCHVISION_TWINS.get(model_name, model_name)
            return get_model(twin, weights=published).state_dict()
    except Exception as error:  # each library's HTTP client has errors of its own
        raise UserError(
            f'cannot download the weights "{weights}" ({error}); give a file of weights instead'
        ) from error


def with_fitting_head(state: State, model: nn.Module) -> State:
    """Return `state` with the model's own last layer, where it has none or one of another shape."""
    own = model.state_dict()
    # The layers with outputs for each class: the last, those that timm names, a detector's.
    names = [n for n, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    heads = {*names[-1:], *([named] if isinstance(named, str) else named)}
    for head in heads | {name for name in names if ".box_predictor." in name}:
        ours, theirs = (
            {key: value.shape for key, value in tensors.items() if key.startswith(f"{head}.")}
            for tensors in (own, state)
        )
        if ours != theirs:
            state = {key: value for key, value in state.items() if key not in theirs}
            state |= {key: own[key] for key in ours}
    return state


def apply_weights(model: nn.Module, state: State, name: str) -> None:
    """Load every tensor, or name the first that does not fit."""
    own = model.state_dict()
    state = {k: v for k, v in state.items() if k in own or not k.startswith(_AUXILIARY_HEADS)}
    problems = [f'the model has no "{key}"' for key in state if key not in own]
    for key, tensor in own.items():
        if key not in state:
            if not key.endswith("num_batches_tracked"):
                problems.append(f'they lack "{key}"')
        elif state[key].shape != tensor.shape:
            shapes = f"{list(state[key].shape)} in them, but {list(tensor.shape)} in the model"
            problems.append(f'"{key}" is {shapes}')
    if problems:
        more = f", and {len(problems) - 1} more tensors differ" if len(problems) > 1 else ""
        raise UserError(f'the weights "{name}" do not fit the model: {problems[0]}{more}')
    model.load_state_dict(own | state)


def _read_file(path: Path) -> State:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except ImportError as error:
        raise UserError(f"reading {path} needs safetensors; install trimnorm[timm]") from error
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects that would run code as they load; "
            "save the weights with torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:  # a damaged file fails in whichever parser meets the damage
        raise UserError(f"cannot read the weights in {path}: {error!r}") from error
    for key in _WRAPPER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise UserError(f"{path} holds no state dict; save one with torch.save(model.state_dict())")
    state = dict(content)
    for prefix in _WRAPPER_PREFIXES:  # left by DistributedDataParallel and torch.compile
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state
