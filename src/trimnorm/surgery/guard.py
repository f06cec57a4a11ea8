"""Notice when another tool has replaced a converted model's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from trimnorm.errors import UserError
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.kinds import is_frozen, is_norm, is_norm_act

Path = tuple[str, ...]


class Guard:
    """A forward pre-hook. It holds the layers themselves, so copies of a model guard their own."""

    # Unpickling a handle also keeps later hooks from taking this one's key.
    handle: RemovableHandle

    def __init__(self, layers: list[tuple[Path, Any]]) -> None:
        self.layers = layers

    def __call__(self, model: nn.Module, args: Any) -> None:
        for path, layer in self.layers:
            found = _at(model, path)
            if found is not layer and found is not None:
                _check_replacement(".".join(path), layer, found)


def install(model: nn.Module, also: list[nn.Module]) -> None:
    # The children too: `forward_features` and a LightningModule's steps never call the model.
    for host in dict.fromkeys([model, *model.children(), *also]):
        layers = [
            (tuple(name.split(".")), layer)
            for name, layer in host.named_modules(remove_duplicate=False)
            if name and isinstance(layer, FilteredNorm)
        ]
        if layers:
            guard = Guard(layers)
            guard.handle = host.register_forward_pre_hook(guard)


def remove(model: nn.Module) -> list[nn.Module]:
    """Remove every guard, and return the modules that had one."""
    guards = _guards(model)
    for _, guard in guards:
        guard.handle.remove()
    return [host for host, _ in guards]


@contextmanager
def layers_put_back(model: nn.Module) -> Iterator[dict[nn.Module, nn.SyncBatchNorm]]:
    """Undo a `convert_sync_batchnorm`, unless the block raises; yield what stood for each layer.

    Those functions hand a layer's tensors to a stock one, which knows neither the target that is
    folded into them nor the fused activation.
    """
    swaps: list[tuple[Any, str, nn.Module, nn.SyncBatchNorm]] = []
    for host, guard in _guards(model):
        for path, layer in guard.layers:
            found = _at(host, path)
            if isinstance(found, nn.SyncBatchNorm) and _took_over(layer, found):
                owner: Any = _at(host, path[:-1])
                layer._buffers.update(found._buffers)
                layer.training = found.training
                owner._modules[path[-1]] = layer
                swaps.append((owner, path[-1], layer, found))
    try:
        yield {layer: found for _, _, layer, found in swaps}
    except BaseException:
        for owner, name, _, found in swaps:
            owner._modules[name] = found
        raise


def _took_over(layer: Any, found: nn.SyncBatchNorm) -> bool:
    return (
        isinstance(layer, FilteredNorm)
        and isinstance(layer, _BatchNorm)
        and found.weight is layer.weight
        and (found.num_features, found.eps) == (layer.num_features, layer.eps)
    )


def _guards(model: nn.Module) -> list[tuple[nn.Module, Guard]]:
    return [
        (host, hook)
        for host in model.modules()
        for hook in host._forward_pre_hooks.values()
        if isinstance(hook, Guard)
    ]


def _at(model: nn.Module, path: Path) -> nn.Module | None:
    found: Any = model
    for name in path:
        found = found._modules.get(name)
        if found is None:
            break
    return found


def _check_replacement(name: str, layer: Any, found: nn.Module) -> None:
    if not isinstance(layer, FilteredNorm):  # reverted on its own
        return
    replaced = f"the filtered norm {name!r} has been replaced by a {type(found).__name__}"
    if isinstance(found, FilteredNorm):
        keeps_activation = found.activation == layer.activation
    elif is_frozen(found) or isinstance(found, nn.Identity):
        # Freezing a norm or folding it into a conv is sound, if that is all there is to it.
        has_act = is_norm_act(layer) and not isinstance(layer.act, nn.Identity)
        keeps_activation = layer.activation is None and (not has_act or is_norm_act(found))
    elif is_norm(found):
        raise UserError(
            f"{replaced}, which does not filter. If convert_sync_batchnorm or a trainer's sync-BN "
            "option did that, turn it off and use trimnorm.convert(model, sync=True); to go on "
            "with stock layers, call trimnorm.revert(model)"
        )
    else:  # a wrapper round the layer, or a new part of the model
        return
    if not keeps_activation:
        raise UserError(
            f"{replaced}, and the activation inside it is lost; call trimnorm.revert(model) "
            "before folding, freezing or replacing such layers"
        )
