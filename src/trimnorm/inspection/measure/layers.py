"""Choose the layers to watch, hook them, and find the channels of the tensors that they pass."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trimnorm._torch import BatchNorm, NormBase
from trimnorm.common import hooks
from trimnorm.common.batches import named_tensors
from trimnorm.common.layer_patterns import Layers, choose_layers, is_conv1d
from trimnorm.errors import UserError
from trimnorm.layers.norm_types import is_norm

_MEASURED = torch.float16, torch.bfloat16, torch.float32, torch.float64
_CHANNELS_FIRST = re.compile(r"[123]d|GroupNorm|LocalResponseNorm")  # in a class's name


def select_layers(model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
    """Return the modules that `layers` asks for, by name.

    By default these are the norms and, in a model without batch norms, the linear layers.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UserError(
            f"expected an nn.Module that takes hooks, got {type(model).__name__}; "
            "pass the model as it was before any scripting or export"
        )
    modules = list(model.named_modules())
    chosen = dict(choose_layers(modules, layers, is_norm, only_norms=False))
    if layers is None and not any(isinstance(module, BatchNorm) for _, module in modules):
        # torch's attention uses the weights of its projection, and never calls it.
        uncalled = {m.out_proj for _, m in modules if isinstance(m, nn.MultiheadAttention)}
        chosen |= {name: m for name, m in modules if is_linear(m) and m not in uncalled}
    if chosen:
        return chosen
    examples = ", ".join(repr(name) for name, _ in modules[1:6]) or "''"
    wanted = "a norm layer or a linear one" if layers is None else "chosen by layers="
    raise UserError(
        f"no layer of the model is {wanted}; "
        f"choose layers by name, such as {examples}, or by type, such as 'Conv2d'"
    )


def is_linear(module: nn.Module) -> bool:
    """Tell whether the module is torch's linear layer, or Hugging Face's `Conv1D`."""
    return isinstance(module, nn.Linear) or is_conv1d(module)


def hook_layers(
    stack: ExitStack,
    layers: dict[str, nn.Module],
    observe: Callable[[str, str, Tensor, object], None],
) -> None:
    """Show each layer's first floating-point input, and all its outputs, to `observe`.

    Args:
        stack: Closing it removes the hooks.
        layers: By name.
        observe: Called with the layer's name, the tensor's role ("input", "output[0].logits"),
            the tensor, and for an output the layer's first argument.
    """
    for name, module in layers.items():

        def before(args: tuple, kwargs: dict, name: str = name) -> None:
            for _, x in float_tensors((args, kwargs)):
                return observe(name, "input", x, None)

        def after(args: tuple, output: object, name: str = name) -> None:
            for role, x in float_tensors(output, "output"):
                observe(name, role, x, args[0] if args else None)

        hooks.before(stack, module, before)
        hooks.after(stack, module, after)


def float_tensors(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of `named_tensors` that hold floating-point values to measure."""
    for name, x in named_tensors(value, path):
        if x.dtype in _MEASURED and x.numel() and not x.is_meta:
            if x.is_nested:
                yield name, torch.cat(x.unbind())
            elif x.layout == torch.strided:
                yield name, x


def channel_axis(module: nn.Module, x: Tensor) -> int:
    """Return the dimension that holds the channels of a layer's tensor, which has at least two.

    That is dimension 1 for convolutions and their norms, and the last in transformers.
    """
    classes = (kind.__name__ for kind in type(module).__mro__)
    if isinstance(module, NormBase) or any(map(_CHANNELS_FIRST.search, classes)):
        return 1
    if is_linear(module) or isinstance(module, nn.Embedding):
        return x.dim() - 1
    weight = getattr(module, "weight", None)
    shape = getattr(module, "normalized_shape", None) or getattr(weight, "shape", None)
    if is_norm(module) and isinstance(shape, Sequence) and x.shape[-len(shape) :] == tuple(shape):
        return max(x.dim() - len(shape), 1)
    return 2 if x.dim() == 3 else 1
