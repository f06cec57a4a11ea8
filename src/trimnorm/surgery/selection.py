"""Choose layers by name, and name them in messages."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from trimnorm.common.layer_patterns import Layers, choose_layers
from trimnorm.errors import UserError
from trimnorm.surgery.kinds import is_norm

Model = TypeVar("Model", bound=nn.Module)
_NAMES_SHOWN = 5


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"expected the model, a torch.nn.Module, got {type(model).__name__}")


def named_norms(model: nn.Module, layers: Layers = None) -> dict[nn.Module, str]:
    """The chosen norm layers, each once, with their names."""
    check_model(model)
    modules = list(model.named_modules(remove_duplicate=False))
    named: dict[nn.Module, str] = {}
    for name, layer in choose_layers(modules, layers, is_norm, only_norms=True):
        named.setdefault(layer, name)
    return named


def norms_of_type(model: nn.Module, cls: type[Model]) -> dict[Model, str]:
    return {layer: name for layer, name in named_norms(model).items() if isinstance(layer, cls)}


def label(name: str, layer: nn.Module) -> str:
    kind = type(layer).__name__
    return f"{name!r} ({kind})" if name else f"this {kind}"


def listed(labels: Sequence[str]) -> str:
    more = len(labels) - _NAMES_SHOWN
    return ", ".join(labels[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
