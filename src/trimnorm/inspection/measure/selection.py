"""Which layers to watch, which tensors they pass, and where those have their channels."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import BatchNorm, NormBase
from trimnorm.common.layer_patterns import Layers, choose_layers, is_conv1d
from trimnorm.errors import UserError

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
    modules = list(model.named_modules())
    chosen = dict(choose_layers(modules, layers, is_norm, only_norms=False))
    if layers is None and not any(isinstance(module, BatchNorm) for _, module in modules):
        # torch's attention uses the weights of its projection, and never calls it.
        idle = {m.out_proj for _, m in modules if isinstance(m, nn.MultiheadAttention)}
        chosen |= {name: m for name, m in modules if is_linear(m) and m not in idle}
    if chosen:
        return chosen
    examples = ", ".join(repr(name) for name, _ in modules[1:6]) or "''"
    wanted = "a norm layer or a linear one" if layers is None else "chosen by layers="
    raise UserError(
        f"no layer of the model is {wanted}; "
        f"choose layers by name, such as {examples}, or by type, such as 'Conv2d'"
    )


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, NormBase | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
        return True
    named = _NORM_NAME.search(type(module).__name__) and not isinstance(module, nn.Sequential)
    return bool(named) and not any(map(is_norm, module.children()))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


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
        module, NormBase
    ):
        return 1
    if is_linear(module) or isinstance(module, nn.Embedding):
        return x.dim() - 1
    weight = getattr(module, "weight", None)
    shape = getattr(module, "normalized_shape", None) or getattr(weight, "shape", None)
    if is_norm(module) and isinstance(shape, Sequence) and x.shape[-len(shape) :] == tuple(shape):
        return max(x.dim() - len(shape), 1)
    return 2 if x.dim() == 3 else 1
