"""Filtered norms back to stock ones, in place."""

from typing import Any

from torch import nn

from trimnorm._torch import child_slots
from trimnorm.errors import UserError
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery import alarm, callers, folding, fusion
from trimnorm.surgery.kinds import ORIGIN, stock_class
from trimnorm.surgery.owners import runs_in_turn, unfused_class
from trimnorm.surgery.selection import Model, check_model, label, norms_of_type


def revert(model: Model) -> Model:
    """Turn filtered norms into stock ones with the same eval function, in place; return the model.

    Fusion is undone, and nothing of trimnorm stays in the model. After an error the model is as it
    was.
    """
    check_model(model)
    with alarm.layers_put_back(model):
        layers = norms_of_type(model, FilteredNorm)
        _check_revertible(model, layers)
        changes: dict[nn.Module, folding.Values] = {
            layer: folding.retargeted(name, layer, folding.Target(), keep_function=True)
            for layer, name in layers.items()
        }
        folding.write(model, changes)

    alarm.remove(model)
    for module in list(model.modules()):
        if _is_chain(module):
            _spell_out_activations(module)
    for layer in layers:
        _swap(layer)
    for module in model.modules():
        fusion.settle(module)
    return model


def _check_revertible(model: nn.Module, layers: dict[FilteredNorm, str]) -> None:
    taken_apart = callers.taken_apart(model)
    owners: dict[nn.Module, list[nn.Module]] = {layer: [] for layer in layers}
    for owner in model.modules():
        for child in owner.children():
            owners.get(child, []).append(owner)

    for layer, name in layers.items():
        in_chains = bool(owners[layer]) and all(
            _is_chain(owner) and owner not in taken_apart for owner in owners[layer]
        )
        if stock_class(layer) is None:
            problem = "is a subclass or has a replaced forward; replace it by hand"
        elif layer.threshold is not None and not folding.has_statistics(layer):
            problem = (
                "has no running statistics, so it filters in eval mode too, which no stock layer "
                "does; to accept other outputs, call convert(model, threshold=None) first"
            )
        elif in_chains:
            continue
        elif layer.activation is not None:
            problem = (
                f"applies {layer.activation} itself, and outside an nn.Sequential there is no "
                "place for that; set its activation to None and apply it in your forward"
            )
        elif ORIGIN not in vars(layer) and any(map(callers.passes_residual, owners[layer])):
            problem = "may be called with residual=; add the residual in your forward instead"
        else:
            continue
        raise UserError(f"cannot revert {label(name, layer)}: it {problem}. The model is unchanged")


def _is_chain(module: nn.Module) -> bool:
    return "forward" not in vars(module) and runs_in_turn(unfused_class(module))


def _spell_out_activations(chain: nn.Module) -> None:
    """Follow each layer that was built with `activation=` by a stock one. No key changes."""
    children = list(child_slots(chain).items())
    child_slots(chain).clear()
    for name, child in children:
        child_slots(chain)[name] = child
        if isinstance(child, FilteredNorm) and child.activation is not None:
            new_name = f"{name}_{child.activation}"
            while new_name in dict(children):
                new_name += "_"
            row = ACTIVATIONS[child.activation]
            child_slots(chain)[new_name] = row.module().train(child.training)


def _swap(layer: Any) -> None:
    stock = stock_class(layer)
    layer.eps = folding.plain_eps(layer)
    for name in (*layer._ATTRIBUTES, ORIGIN):
        vars(layer).pop(name, None)
    layer.__class__ = stock
    if not isinstance(layer, nn.SyncBatchNorm):
        vars(layer).pop("process_group", None)
