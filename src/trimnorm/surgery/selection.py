"""Find a model's batch and group norms, and name them in messages."""

from collections.abc import Mapping
from typing import TypeVar, cast

from torch import nn

from trimnorm.common.layer_patterns import Layers, choose_layers
from trimnorm.errors import UserError
from trimnorm.layers.norm_types import norm_type
from trimnorm.surgery.kinds import Norm

Model = TypeVar("Model", bound=nn.Module)
_NAMES_SHOWN = 5


def named_norms(model: nn.Module, layers: Layers = None) -> dict[Norm, str]:
    """Return the batch, frozen and group norms that `layers` chooses, each once, with its name."""
    if not isinstance(model, nn.Module):
        raise UserError(f"expected the model, a torch.nn.Module, got {type(model).__name__}")
    chosen = choose_layers(
        list(model.named_modules(remove_duplicate=False)),
        layers,
        lambda module: norm_type(module) in ("batch", "frozen", "group"),
        only_norms=True,
    )
    named: dict[Norm, str] = {}
    for name, layer in chosen:
        named.setdefault(cast(Norm, layer), name)
    return named


def describe(layers: Mapping[Model, str]) -> str:
    """List the first few of these named layers for a message: "'bn1' (BatchNorm2d) and 3 more"."""
    labels = [
        f"{name!r} ({type(layer).__name__})" if name else f"this {type(layer).__name__}"
        for layer, name in layers.items()
    ]
    more = len(labels) - _NAMES_SHOWN
    return ", ".join(labels[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
