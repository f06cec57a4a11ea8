"""Find what holds weights in a model, and what `skip=` names of it."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.parameter import is_lazy

from trimnorm.common.layer_patterns import Layers, choose_layers, is_conv1d
from trimnorm.errors import UserError

_STANDARD = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.MultiheadAttention,
)


@dataclass
class Layer:
    """A linear or convolution layer, or any other holder of a weight matrix.

    Attributes:
        module: The layer, or an empty module that stands for a bare parameter.
        kind: The name of its type, or "Parameter".
        is_standard: Whether it is a layer of torch's or Hugging Face's `Conv1D`. Any other is
            rounded only where its matrix turns up in such a layer's product.
        paths: Its name, and any others under which the model shares it.
    """

    module: nn.Module
    kind: str
    is_standard: bool
    paths: list[str]

    @property
    def linear_shape(self) -> tuple[int, int] | None:
        """The (out, in) sizes of a linear layer that stands alone, and None for any other."""
        module = self.module
        if is_conv1d(module):
            inputs, outputs = cast(Tensor, module.weight).shape
            return outputs, inputs
        if isinstance(module, nn.Linear) and type(module) is not NonDynamicallyQuantizableLinear:
            return module.out_features, module.in_features
        return None


class Inventory:
    """A model's layers by name. An attention's input projection is called "NAME.in_proj"."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UserError(f"model must be an nn.Module, got {type(model).__name__}")
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.layers: dict[str, Layer] = {}
        self.owners: dict[Tensor, str] = {}  # the layer of each weight
        found: dict[tuple[nn.Module, str], Layer] = {}

        def add(path: str, module: nn.Module, key: str, weights: list[Tensor]) -> None:
            """Note the module, or with a `key` that parameter of it."""
            standard = not key and (isinstance(module, _STANDARD) or is_conv1d(module))
            if (module, key) not in found:
                holder, kind = (
                    (nn.Module(), "Parameter") if key else (module, type(module).__name__)
                )
                found[module, key] = self.layers[path] = Layer(holder, kind, standard, [])
                # A weight that an embedding shares with a linear layer counts as the latter's.
                self.owners |= {w: path for w in weights if standard or w not in self.owners}
            found[module, key].paths.append(path)

        for name, module in self.modules.items():
            own = dict(module.named_parameters(recurse=False))
            if standard := isinstance(module, _STANDARD) or is_conv1d(module):
                weights = [own.pop(key) for key in list(own) if "weight" in key]
                weights += getattr(module, "parametrizations", nn.Module()).parameters()
                attends = isinstance(module, nn.MultiheadAttention)
                add(join(name, "in_proj") if attends else name, module, "", weights)
            elif ".parametrizations." in f".{name}" and all(p in self.owners for p in own.values()):
                continue
            matrices = {key: p for key, p in own.items() if _is_matrix(p)}
            if matrices and name and not standard and not list(module.children()):
                add(name, module, "", list(matrices.values()))
            else:
                for key, matrix in matrices.items():
                    add(join(name, key), module, key, [matrix])

    def matching(self, skip: Layers) -> list[str]:
        """The layers that `skip` names, or that lie in a module that it names, by any path."""
        if skip is None:
            return []
        holders = {path: layer.module for layer in self.layers.values() for path in layer.paths}
        chosen = choose_layers(
            list((self.modules | holders).items()),
            skip,
            set(holders.values()).__contains__,
            only_norms=True,
            argument="skip",
            noun="linear or convolution layer",
        )
        paths = {path for path, _ in chosen}
        return [name for name, layer in self.layers.items() if paths.intersection(layer.paths)]


def conv1d_to_linear(model: nn.Module) -> nn.Module:
    """Replace each `Conv1D` of Hugging Face, as in GPT-2, with the `nn.Linear` that it stands for.

    torchao quantises only the latter. The model computes the same, but its state dict holds those
    weights transposed, so call this on a fresh model too before you load that into it.

    Args:
        model: The model to change, in place.

    Returns:
        The same model.

    Examples:
        >>> quantize_(conv1d_to_linear(gpt2), Int8DynamicActivationInt8WeightConfig())
    """
    linears: dict[nn.Module, nn.Linear] = {}
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and is_conv1d(layer):
            if layer not in linears:
                weight = layer.get_parameter("weight")
                linear = linears[layer] = nn.Linear(len(weight), weight.shape[1], device="meta")
                linear.weight = nn.Parameter(weight.detach().T.contiguous(), weight.requires_grad)
                linear.bias = layer.get_parameter("bias")
            model.set_submodule(path, linears[layer].train(layer.training))
    return model


def join(name: str, part: str) -> str:
    """The path of `part` in the module called `name`, which is "" for the model itself."""
    return f"{name}.{part}" if name else part


def _is_matrix(parameter: Tensor) -> bool:
    """Whether it is more than a vector of gains or biases, however that is shaped."""
    return not is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
