"""Which layers to watch, which tensors they pass, and where those have their channels."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from trimnorm.errors import UserError

Layers = str | Sequence[str] | Callable[[str, nn.Module], bool] | None

# Libraries write their own norms, so go by name: LlamaRMSNorm, FrozenBatchNorm2d, LayerNorm2d.
_NORM_NAME = re.compile(r"(?<!Weight)(?<!Spectral)Norm(?![a-z])")
_MEASURED = torch.float16, torch.bfloat16, torch.float32, torch.float64
_CHANNELS_FIRST = re.compile(r"[123]d|GroupNorm|LocalResponseNorm")


def select_layers(model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UserError(
            f"expected an nn.Module that takes hooks, got {type(model).__name__}; "
            "pass the model as it was before any scripting or export"
        )
    modules = dict(model.named_modules())
    examples = ", ".join(repr(name) for name in list(modules)[1:6]) or "''"
    if layers is None:
        chosen = {name: module for name, module in modules.items() if is_norm(module)}
        wanted = "a norm layer"
    elif callable(layers) and not isinstance(layers, type | nn.Module):
        chosen = {name: module for name, module in modules.items() if layers(name, module)}
        wanted = "accepted by the function given as layers"
    else:
        several = isinstance(layers, Iterable) and not isinstance(layers, str)
        patterns: Any = layers if several else [layers]
        matched: set[str] = set()
        for pattern in patterns:
            names = {name for name, module in modules.items() if _matches(pattern, name, module)}
            if not names:
                raise UserError(
                    f"no layer's name or type matches {pattern!r}; use a name such as {examples}, "
                    "a type such as 'Conv2d', or a pattern with *"
                )
            matched |= names
        chosen = {name: module for name, module in modules.items() if name in matched}
        wanted = "named by an empty list"
    if not chosen:
        raise UserError(
            f"no layer of the model is {wanted}; choose layers by name, such as {examples}, "
            "or by type, such as 'Conv2d'"
        )
    return chosen


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    if not isinstance(pattern, str):
        raise UserError(f"layers must be patterns such as 'layer1.*' or 'Conv2d', got {pattern!r}")
    return name == pattern or any(fnmatchcase(x, pattern) for x in (name, type(module).__name__))


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, _NormBase | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
        return True
    named = _NORM_NAME.search(type(module).__name__) and not isinstance(module, nn.Sequential)
    return bool(named) and not any(map(is_norm, module.children()))


def float_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors worth measuring in a nested value, each with its path: "[0]", ".logits"."""
    if isinstance(value, Tensor):
        if value.dtype in _MEASURED and value.numel() and not value.is_meta:
            if value.is_nested:
                yield name, torch.cat(value.unbind())
            elif value.layout == torch.strided:
                yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from float_tensors(item, f"{name}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from float_tensors(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value):
        for each in dataclasses.fields(value):
            yield from float_tensors(getattr(value, each.name, None), f"{name}.{each.name}")


def channel_axis(module: nn.Module, x: Tensor) -> int:
    """Dimension 1, as in torch's convolutions; the last in transformers. x has two or more."""
    if any(_CHANNELS_FIRST.search(kind.__name__) for kind in type(module).__mro__) or isinstance(
        module, _NormBase
    ):
        return 1
    if isinstance(module, nn.Linear | nn.Embedding):
        return x.dim() - 1
    weight = getattr(module, "weight", None)
    shape = getattr(module, "normalized_shape", None) or getattr(weight, "shape", None)
    if is_norm(module) and isinstance(shape, Sequence) and x.shape[-len(shape) :] == tuple(shape):
        return max(x.dim() - len(shape), 1)
    return 2 if x.dim() == 3 else 1
