"""Notice when a converted model's layers are replaced, or a fused pair is parted."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from trimnorm._torch import BatchNorm, buffer_slots, child_slots, forward_pre_hooks
from trimnorm.errors import UserError
from trimnorm.kernels.activations import ACTIVATIONS, name_of
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.bookkeeping import WATCHED, fusion_of, watched
from trimnorm.surgery.kinds import is_frozen, is_norm, is_norm_act

Path = tuple[str, ...]


class Guard:
    """A forward pre-hook. Each owner lists its own layers, so a new part raises no alarm."""

    # Unpickling a handle also keeps later hooks from taking this one's key.
    handle: RemovableHandle

    def __init__(self, owners: list[Path]) -> None:
        self.owners = owners

    def __call__(self, model: nn.Module, args: Any) -> None:
        for path in self.owners:
            owner = _at(model, path)
            if owner is not None:
                for name, child in watched(owner).items():
                    if child_slots(owner).get(name) is not child:
                        check = _check_move if _holds(owner, child) else _check_loss
                        check(owner, name, ".".join((*path, name)))


def install(model: nn.Module, also: list[nn.Module]) -> None:
    for owner in model.modules():
        ours = {
            name: child
            for name, child in child_slots(owner).items()
            if child is not None and (isinstance(child, FilteredNorm) or fusion_of(child))
        }
        if ours:
            vars(owner)[WATCHED] = ours
    # The children too: `forward_features` and a LightningModule's steps never call the model.
    for host in dict.fromkeys([model, *model.children(), *also]):
        owners = [
            tuple(name.split(".")) if name else ()
            for name, owner in host.named_modules()
            if watched(owner)
        ]
        if owners and not isinstance(host, FilteredNorm):
            guard = Guard(owners)
            guard.handle = host.register_forward_pre_hook(guard)


def remove(model: nn.Module) -> list[nn.Module]:
    """Remove every guard, and return the modules that had one."""
    hosts = []
    for module in model.modules():
        vars(module).pop(WATCHED, None)
        for hook in forward_pre_hooks(module):
            if isinstance(hook, Guard):
                hook.handle.remove()
                hosts.append(module)
    return hosts


@contextmanager
def layers_put_back(model: nn.Module) -> Iterator[dict[nn.Module, nn.SyncBatchNorm]]:
    """Undo a `convert_sync_batchnorm`, unless the block raises; yield what stood for each layer.

    Those functions hand a layer's tensors to a stock one, which knows neither the target that is
    folded into them nor the fused activation.
    """
    swaps: list[tuple[nn.Module, str, nn.Module, nn.SyncBatchNorm]] = []
    for owner in list(model.modules()):
        for name, layer in watched(owner).items():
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
    old = watched(owner)[name]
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


def _holds(owner: nn.Module, module: nn.Module) -> bool:
    return _among(owner.modules(), module)


def _among(modules: Iterable[nn.Module], module: nn.Module | None) -> bool:
    return any(each is module for each in modules)  # `in` breaks a compiled graph


def _check_move(owner: nn.Module, name: str, full_name: str) -> None:
    """Raise if a step has come between this watched child and the norm that it is fused with."""
    moved = watched(owner)[name]
    fusion = fusion_of(moved)
    if fusion and isinstance(owner, nn.Sequential) and _holds(owner, fusion.norms[0]):
        steps = [step for step in owner if step is moved or type(step) is not nn.Identity]
        for before, step in itertools.pairwise(steps):
            if step is moved and not _holds(before, fusion.norms[0]):
                raise UserError(
                    f"a {type(before).__name__} now comes before the activation {full_name!r}, "
                    "which a fused norm applies earlier; call trimnorm.revert(model), or convert "
                    "it again"
                )


def _check_loss(owner: nn.Module, name: str, full_name: str) -> None:
    """Raise if the model is wrong without this watched child."""
    old, new = watched(owner)[name], child_slots(owner).get(_slot(owner, name))
    if _among(watched(owner).values(), new):  # a neighbour has moved up
        new = None
    fate = "removed" if new is None else f"replaced by a {type(new).__name__}"

    fusion = fusion_of(old)
    if fusion is not None:
        kind = name_of(new)
        harmless = kind and kind == name_of(fusion.activation) and ACTIVATIONS[kind].idempotent
        if not harmless and any(_holds(owner, norm) for norm in fusion.norms):
            raise UserError(
                f"the activation {full_name!r} has been {fate}, but the norm before it is fused "
                "and still applies it; call trimnorm.revert(model), or convert it again"
            )
    elif isinstance(old, FilteredNorm):  # else it was reverted on its own
        message = f"the filtered norm {full_name!r} has been {fate}"
        if (
            new is not None
            and is_norm(new)
            and not (isinstance(new, FilteredNorm) or is_frozen(new))
        ):
            raise UserError(
                f"{message}, which does not filter. If convert_sync_batchnorm or a trainer's "
                "sync-BN option did that, turn it off and use trimnorm.convert(model, sync=True); "
                "to go on with stock layers, call trimnorm.revert(model)"
            )
        if _loses_activation(owner, old, new):
            raise UserError(
                f"{message}, and the activation inside it is lost; call trimnorm.revert(model) "
                "before folding, freezing or replacing such layers"
            )


def _loses_activation(owner: nn.Module, old: Any, new: nn.Module | None) -> bool:
    if isinstance(new, FilteredNorm) and new.activation == old.activation:
        return False
    for placeholder in watched(owner).values():
        fusion = fusion_of(placeholder)
        if fusion is not None and _among(fusion.norms, old):
            return _holds(owner, placeholder)
    # Freezing a norm or folding it into a conv is sound, if that is all there is to it.
    if new is None or not (is_norm(new) or isinstance(new, nn.Identity)):
        return False
    has_act = is_norm_act(old) and not isinstance(old.act, nn.Identity)
    return old.activation is not None or (has_act and not is_norm_act(new))
