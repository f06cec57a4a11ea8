"""Stock norms to filtered ones, in place."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from trimnorm._torch import buffer_slots
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.kernels.checks import checked_settings
from trimnorm.kernels.contract import Settings
from trimnorm.layers import SyncFilteredBatchNorm
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery import alarm, folding, fusion
from trimnorm.surgery.groups import set_groups
from trimnorm.surgery.kinds import ORIGIN, channel_count, is_frozen, is_norm_act, kinds, stock_class
from trimnorm.surgery.selection import Model, check_model, label, listed, named_norms


def convert(
    model: Model,
    *,
    threshold: float | None = 4.0,
    target_mean: float = 0.0,
    target_std: float = 1.0,
    variance_floor: float = 0.01,
    sync: bool = False,
    fuse: bool = False,
    groups: int | None = None,
    layers: Layers = None,
    frozen: bool = False,
) -> Model:
    """Turn the model's batch norms into filtered ones, in place, and return the model.

    Parameter objects, hooks and modes stay. A trained layer keeps its eval function, and should be
    calibrated before more training; a fresh one keeps its γ and β. Converting again applies the
    new settings. After an error the model is as it was.

    Args:
        threshold, target_mean, target_std, variance_floor: as for `FilteredBatchNorm2d`.
        sync: filter against the joined batch of all ranks. An `nn.SyncBatchNorm` always does.
        fuse: run activations and residual sums inside the norms, in each training call
            where nothing could tell.
        groups: make `FilteredGroupNorm` layers, with the most groups up to this number that divide
            the channels and have at least two each. Only then is `nn.GroupNorm` converted; it keeps
            its own groups.
        layers: patterns for the names or types of the layers or of modules that hold them, such as
            `["layer4", "*.bn1", "BatchNorm1d"]`, or a function of `(name, layer)`. By default, all.
        frozen: also convert `FrozenBatchNorm2d` layers, which makes them trainable.
    """
    settings = checked_settings(threshold, 0.0, target_mean, target_std, variance_floor, None)
    if groups is not None and (type(groups) is not int or groups < 1):
        raise UserError(f"groups must be a positive integer such as 32, or None, got {groups!r}")
    target = folding.Target(settings.target_mean, settings.target_std)
    check_model(model)

    with alarm.layers_put_back(model) as replacements:
        chosen, notes = _convertible(named_norms(model, layers), groups, frozen)
        trained = {layer: name for layer, name in chosen.items() if folding.is_trained(layer)}
        if threshold is not None and groups is None:
            _check_statistics(trained)
        if groups is not None:
            notes += _notes_on_groups(chosen)
        if trained:  # then so are the layers that have no statistics to show it
            bare = {layer: n for layer, n in chosen.items() if not folding.has_statistics(layer)}
            notes += _notes_on_trained(trained | bare, threshold, variance_floor, groups)
        changes = {
            layer: folding.retargeted(name, layer, target, keep_function=layer in trained)
            for layer, name in chosen.items()
        }
        for note in notes:  # before any change, since a warning may be set to raise
            warnings.warn(note, stacklevel=2)
        folding.write(model, changes)

    alarmed = alarm.remove(model)
    for layer in chosen:
        if layer in replacements:
            vars(layer)["process_group"] = replacements[layer].process_group
        _swap(layer, settings, sync or layer in replacements, groups)
        vars(layer)["_fuse"] = bool(fuse)
    for module in model.modules():
        fusion.settle(module)
    alarm.install(model, also=alarmed)
    return model


def _convertible(
    norms: dict[nn.Module, str], groups: int | None, frozen: bool
) -> tuple[dict[nn.Module, str], list[str]]:
    """The layers to convert, and a note on each sort of those that are left."""
    chosen, left_frozen, unknown, group_norms = {}, [], [], []
    for layer, name in norms.items():
        if isinstance(layer, LazyModuleMixin):
            raise UserError(
                f"{label(name, layer)} is lazy and has not seen an input yet; run one batch "
                "through the model in eval mode, then convert it"
            )
        if groups is None and _is_stock_group_norm(layer):
            group_norms.append(label(name, layer))
        elif is_frozen(layer) and not frozen:
            left_frozen.append(label(name, layer))
        elif stock_class(layer) is None:
            unknown.append(label(name, layer))
        else:
            chosen[layer] = name

    notes = []
    if left_frozen:
        notes.append(
            f"left frozen: {listed(left_frozen)}; pass frozen=True to convert and train them"
        )
    if unknown:
        notes.append(
            f"left alone, since a subclass or a replaced forward may do anything: "
            f"{listed(unknown)}; build these on trimnorm's layers instead"
        )
    if not chosen:
        if group_norms:
            notes.append(f"pass groups=32 to convert the group norms: {listed(group_norms)}")
        reasons = "; also ".join(notes) or "no batch norm is in the model, or among those chosen"
        raise UserError(f"nothing to convert: {reasons}")
    return chosen, notes


def _is_stock_group_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.GroupNorm) and not isinstance(layer, FilteredNorm)


def _notes_on_groups(chosen: dict[nn.Module, str]) -> list[str]:
    single = [
        label(name, layer)
        for layer, name in chosen.items()
        if stock_class(layer) is nn.BatchNorm1d and channel_count(layer) == 1
    ]
    note = (
        f"only one channel in {listed(single)}: an (N, C) input will come out constant; "
        "leave these out with layers=..."
    )
    return [note] if single else []


def _check_statistics(trained: dict[nn.Module, str]) -> None:
    for layer, name in trained.items():
        if not isinstance(layer, FilteredNorm) and not folding.has_statistics(layer):
            raise UserError(
                f"{label(name, layer)} is trained but has no running statistics, so a filter would "
                "change its eval outputs; leave it out with convert(model, layers=...) or, to "
                "accept that, call convert(model, threshold=None) first. The model is unchanged"
            )


def _notes_on_trained(
    trained: dict[nn.Module, str], threshold: float | None, floor: float, groups: int | None
) -> list[str]:
    uncalibrated: list[str] = []
    changed: list[str] = []
    for layer, name in trained.items():
        before = getattr(layer, "threshold", None), getattr(layer, "variance_floor", 0.0)
        same_filter = before == (threshold, floor) or before[0] is threshold is None
        if groups is not None and not isinstance(layer, nn.GroupNorm):
            changed.append(label(name, layer))
        elif not same_filter:
            (uncalibrated if folding.has_statistics(layer) else changed).append(label(name, layer))
    notes = []
    if uncalibrated:
        notes.append(
            "the model is trained, and its eval outputs are unchanged. Before more training it "
            "should be calibrated, or train mode will differ from what it learnt: call "
            "trimnorm.calibrate(model, batches)"
        )
    if changed:
        notes.append(
            "eval outputs change, since these trained layers will use their input's statistics, "
            f"not running ones: {listed(changed)}; fine-tune the model"
        )
    return notes


def _swap(layer: Any, settings: Settings, sync: bool, groups: int | None) -> None:
    """Change the class, so that whatever refers to the layer or its tensors stays right."""
    stock, channels, eps = stock_class(layer), channel_count(layer), folding.plain_eps(layer)
    assert stock is not None
    activation = layer.activation if isinstance(layer, FilteredNorm) else None
    if is_frozen(layer):
        _thaw(layer, channels)
    if groups is not None and not issubclass(stock, nn.GroupNorm):
        stock = kinds()[stock].grouped
        _regroup(layer, channels, groups)

    kind = kinds()[stock]
    layer.__class__ = kind.synchronised if sync else kind.filtered
    setattr(layer, ORIGIN, stock)
    if isinstance(layer, SyncFilteredBatchNorm):
        vars(layer).setdefault("process_group", None)
    else:
        vars(layer).pop("process_group", None)
    grouped = isinstance(layer, nn.GroupNorm)
    layer.eps = eps if grouped else eps / settings.target_std**2
    layer._configure(settings._replace(activation=activation), 1 if grouped else channels)


def _thaw(layer: Any, channels: int) -> None:
    """Give a frozen norm the attributes of a trainable one."""
    for name in ("weight", "bias"):
        layer.register_parameter(name, nn.Parameter(buffer_slots(layer).pop(name)))
    steps = torch.zeros((), dtype=torch.long, device=layer.weight.device)
    layer.register_buffer("num_batches_tracked", steps)
    vars(layer).update(num_features=channels, momentum=0.1, affine=True, track_running_stats=True)


def _regroup(layer: Any, channels: int, groups: int) -> None:
    """Give a batch norm the attributes of a group norm."""
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        delattr(layer, name)
    for name in ("num_features", "momentum", "track_running_stats"):
        delattr(layer, name)
    set_groups(layer, channels, groups)
    if is_norm_act(layer):
        layer._fast_norm = False  # read by timm's GroupNormAct, after a revert
