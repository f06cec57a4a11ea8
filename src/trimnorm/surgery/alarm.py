"""Notice when a converted model's layers are replaced, as by `convert_sync_batchnorm`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from trimnorm._torch import BatchNorm, buffer_slots, child_slots, forward_pre_hooks
from trimnorm.errors import UserError
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.kinds import is_norm, is_norm_act

Path = tuple[str, ...]
_WATCHED = "_trimnorm_watched"  # on a module: its filtered children, by name


class Alarm:
    """A forward pre-hook. Each owner lists its own layers, so a new part raises no alarm."""

    # Unpickling a handle also keeps later hooks from taking this one's key.
    handle: RemovableHandle

    def __init__(self, owners: list[Path]) -> None:
        self.owners = owners

    def __call__(self, model: nn.Module, args: Any) -> None:
        for path in self.owners:
            owner = _at(model, path)
            if owner is not None:
                for name, child in _watched(owner).items():
                    if child_slots(owner).get(name) is not child:
                        _check_successor(owner, name, ".".join((*path, name)))


def install(model: nn.Module, also: list[nn.Module]) -> None:
    for owner in model.modules():
        ours = {
            name: child
            for name, child in child_slots(owner).items()
            if isinstance(child, FilteredNorm)
        }
        if ours:
            vars(owner)[_WATCHED] = ours
    # The children too: `forward_features` and a LightningModule's steps never call the model.
    for host in dict.fromkeys([model, *model.children(), *also]):
        owners = [
            tuple(name.split(".")) if name else ()
            for name, owner in host.named_modules()
            if _watched(owner)
        ]
        if owners and not isinstance(host, FilteredNorm):
            alarm = Alarm(owners)
            alarm.handle = host.register_forward_pre_hook(alarm)


def remove(model: nn.Module) -> list[nn.Module]:
    """Remove every alarm, and return the modules that had one."""
    hosts = []
    for module in model.modules():
        vars(module).pop(_WATCHED, None)
        for hook in forward_pre_hooks(module):
            if isinstance(hook, Alarm):
                hook.handle.remove()
                hosts.append(module)
    return hosts


@contextmanager
def layers_put_back(model: nn.Module) -> Iterator[dict[nn.Module, nn.SyncBatchNorm]]:
    """Undo a `convert_sync_batchnorm`, unless the block raises; yield what stood for each layer.

    Those functions hand a layer's tensors to a stock one, which knows neither the target that is
    folded into them nor the layer's own activation.
    """
    swaps: list[tuple[nn.Module, str, nn.Module, nn.SyncBatchNorm]] = []
    for owner in list(model.modules()):
        for name, layer in _watched(owner).items():
            slot = _slot(owner, name)
            found = child_slots(owner).get(slot)
            if isinstance(found, nn.SyncBatchNorm) and _took_over(layer, found):
                buffer_slots(layer).update(buffer_slots(found))
                layer.training = found.training
                child_slots(owner)[slot] = layer
                swaps.append((owner, slot, layer, found))
    try:
        yield {layer: found for _, _, layer, found in swaps}
    except BaseException:
        for owner, slot, _, found in swaps:
            child_slots(owner)[slot] = found
        raise


def _watched(owner: nn.Module) -> dict[str, Any]:
    return owner.__dict__.get(_WATCHED, {})


def _took_over(layer: Any, found: Any) -> bool:
    return (
        isinstance(found, nn.SyncBatchNorm)
        and isinstance(layer, FilteredNorm)
        and isinstance(layer, BatchNorm)
        and found.weight is layer.weight
        and (found.num_features, found.eps) == (layer.num_features, layer.eps)
    )


def _slot(owner: nn.Module, name: str) -> str:
    """Where a watched child's successor is: inserting and deleting renumber a Sequential."""
    old = _watched(owner)[name]
    for slot, child in child_slots(owner).items():
        if _took_over(old, child) and old.weight is not None:
            return slot
    return name


def _at(model: nn.Module, path: Path) -> nn.Module | None:
    found: Any = model
    for name in path:
        found = child_slots(found).get(name)
        if found is None:
            break
    return found


def _among(modules: Iterable[nn.Module], module: nn.Module | None) -> bool:
    return any(each is module for each in modules)  # `in` breaks a compiled graph


def _check_successor(owner: nn.Module, name: str, full_name: str) -> None:
    """Raise if the model is wrong with what stands in this watched child's place."""
    old, new = _watched(owner)[name], child_slots(owner).get(_slot(owner, name))
    if not isinstance(old, FilteredNorm) or _among(owner.modules(), old):
        return  # reverted on its own, moved or wrapped
    if new is None or _among(_watched(owner).values(), new):
        return  # removed
    message = f"the filtered norm {full_name!r} has been replaced by a {type(new).__name__}"
    if isinstance(new, BatchNorm) and not isinstance(new, FilteredNorm):
        raise UserError(
            f"{message}, which does not filter. If convert_sync_batchnorm or a trainer's "
            "sync-BN option did that, turn it off and use trimnorm.convert(model, sync=True); "
            "to go on with stock layers, call trimnorm.revert(model)"
        )
    if _loses_activation(old, new):
        raise UserError(
            f"{message}, and the activation inside it is lost; call trimnorm.revert(model) "
            "before folding, freezing or replacing such layers"
        )


def _loses_activation(old: Any, new: nn.Module) -> bool:
    """Freezing a norm or folding it into a conv is sound, if that is all there is to it."""
    if isinstance(new, FilteredNorm) and new.activation == old.activation:
        return False
    if not (is_norm(new) or isinstance(new, nn.Identity)):
        return False
    has_act = is_norm_act(old) and not isinstance(old.act, nn.Identity)
    return old.activation is not None or (has_act and not is_norm_act(new))
