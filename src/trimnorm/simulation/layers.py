"""Which of a model's layers can be rounded, and what else holds weights."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trimnorm.common.layer_patterns import Layers, choose_layers, is_conv1d
from trimnorm.errors import UserError

_STOCK = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def inside(name: str, part: str) -> str:
    return f"{name}.{part}" if name else part


class Inventory:
    """`layers` are those to round. An attention's input projection goes by "<name>.in_proj"."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UserError(f"model must be an nn.Module, got {type(model).__name__}")
        self.modules = dict(model.named_modules())
        self.layers: dict[str, nn.Module] = {}
        self.others: dict[str, str] = {}  # what else holds weights: its name, and its description
        for name, module in self.modules.items():
            own = dict(module.named_parameters(recurse=False))
            attends = isinstance(module, nn.MultiheadAttention)
            if attends or isinstance(module, _STOCK) or is_conv1d(module):
                self.layers[inside(name, "in_proj") if attends else name] = module
                own = {
                    key: p for key, p in own.items() if "weight" not in key and "bias" not in key
                }
            elif isinstance(module, nn.LayerNorm | nn.RMSNorm) or self._parametrises(name):
                continue
            matrices = [key for key, parameter in own.items() if _is_matrix(parameter)]
            if name and name not in self.layers and not any(True for _ in module.children()):
                self.others |= {name: type(module).__name__} if matrices else {}
            else:
                self.others |= {inside(name, key): "Parameter" for key in matrices}
        if not self.layers:
            raise UserError(
                f"{type(model).__name__} has no linear or convolution layer to round; if it is "
                "scripted, exported or quantised, pass the model that it was made from"
            )

    def matching(self, skip: Layers) -> list[str]:
        """The layers and other holders of weights that `skip` names, or that lie within those."""
        if skip is None:
            return []
        holders = {name: self.modules.get(name, nn.Module()) for name in self.others} | self.layers
        named = self.modules | holders
        chosen = choose_layers(
            list(named.items()),
            skip,
            set(holders.values()).__contains__,
            only_norms=True,
            argument="skip",
            noun="linear or convolution layer",
        )
        return [name for name, _ in chosen if name in holders]

    def _parametrises(self, name: str) -> bool:
        owner, found, _ = f".{name}".partition(".parametrizations.")
        return bool(found) and self.modules[owner[1:]] in self.layers.values()


def _is_matrix(parameter: Tensor) -> bool:
    """Not a vector of gains or biases, however that is shaped."""
    return not is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
