"""Turn stock norms into filtered ones, in place."""

import sys
import warnings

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
from trimnorm.layers.norm_types import norm_type
from trimnorm.surgery import folding, kinds, replacement_check
from trimnorm.surgery.fused import update_fusion
from trimnorm.surgery.groups import fitting_groups
from trimnorm.surgery.kinds import Norm
from trimnorm.surgery.selection import Model, describe, named_norms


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
    """Turn the model's batch norms into filtered ones, in place.

    Each layer stays the same object, so its parameters, hooks and mode stay, and an optimizer that
    was built earlier still trains it. A trained layer keeps its eval outputs, and should go
    through `calibrate` before more training. An untrained one keeps its γ and β, so load weights
    first. Converting again applies the new settings, `sync` and `fuse` included.

    torch's and timm's norms are converted. Any other subclass is left, and named in a warning.

    Args:
        model: The model, before it is wrapped in DDP or FSDP.
        threshold: Values further than this many standard deviations from their channel's mean are
            left out of the statistics. None turns filtering off.
        target_mean: The mean of the normalised values, before γ and β.
        target_std: Their standard deviation.
        variance_floor: The filtered variance is at least this share of the unfiltered one.
        sync: Filter over the joined batch of all ranks. An `nn.SyncBatchNorm` always does.
        fuse: In training, run each norm with its activation and residual sum as one kernel.
        groups: Make group norms instead, each with the most groups up to this number that divide
            its channels and have at least two each. A trained model then needs fine-tuning. Only
            with this is an `nn.GroupNorm` converted; it keeps its own groups.
        layers: The layers to convert, by default all. Patterns such as `["layer4", "*.bn1"]` match
            the name of a norm or of a module that holds it; one that matches no name is tried on
            types, as in `"BatchNorm1d"`. A function of `(name, layer)` works too.
        frozen: Also convert torchvision's and timm's frozen batch norms, which makes them
            trainable. Build the optimizer afterwards.

    Returns:
        The same model.

    Raises:
        ValueError: If nothing can be converted, or a trained layer cannot keep its outputs. The
            model is then unchanged.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> model = trimnorm.convert(model, fuse=True)
    """
    from trimnorm.migrations.pickles import upgrade_fusion

    settings = checked_settings(threshold, 0.0, target_mean, target_std, variance_floor, None)
    if groups is not None and (type(groups) is not int or groups < 1):
        raise UserError(f"groups must be a positive integer such as 32, or None, got {groups!r}")
    chosen, notes = _convertible(named_norms(model, layers), groups, frozen)
    trained = {layer for layer in chosen if folding.is_trained(layer)}
    if trained:
        notes += _check_trained(chosen, trained, threshold, variance_floor, groups)
    target = folding.Target(settings.target_mean, settings.target_std)
    changes = {
        layer: folding.change_target(name, layer, target, keep_function=layer in trained)
        for layer, name in chosen.items()
    }
    for note in notes:  # before any change, since warnings may be set to raise
        warnings.warn(note, stacklevel=2)
    folding.write(model, changes)

    upgrade_fusion(model)
    for layer in chosen:
        _swap_class(layer, settings, sync, groups)
        vars(layer)["_fuse"] = bool(fuse)
    update_fusion(model)
    replacement_check.install(model)
    return model


def _convertible(
    norms: dict[Norm, str], groups: int | None, frozen: bool
) -> tuple[dict[Norm, str], list[str]]:
    """Return the layers to convert, and a warning for each sort of those that are left."""
    chosen, left_frozen, unknown, group_norms = {}, {}, {}, {}
    for layer, name in norms.items():
        if isinstance(layer, LazyModuleMixin):
            raise UserError(
                f"{describe({layer: name})} is lazy and has not seen an input yet; run one batch "
                "through the model in eval mode, then convert it"
            )
        if norm_type(layer) == "group" and groups is None and not isinstance(layer, FilteredNorm):
            group_norms[layer] = name
        elif norm_type(layer) == "frozen" and not frozen:
            left_frozen[layer] = name
        elif kinds.stock_class(layer) is None:
            unknown[layer] = name
        else:
            chosen[layer] = name

    notes = []
    if left_frozen:
        notes.append(
            f"left frozen: {describe(left_frozen)}; pass frozen=True to convert and train them"
        )
    if unknown:
        notes.append(
            "left alone, since a subclass or a replaced forward may do anything: "
            f"{describe(unknown)}; build these on trimnorm's layers instead"
        )
    if not chosen:
        if group_norms:
            notes.append(f"pass groups=32 to convert the group norms: {describe(group_norms)}")
        reasons = "; also ".join(notes) or "no batch norm is in the model, or among those chosen"
        raise UserError(f"nothing to convert: {reasons}")
    return chosen, notes


def _check_trained(
    chosen: dict[Norm, str],
    trained: set[Norm],
    threshold: float | None,
    floor: float,
    groups: int | None,
) -> list[str]:
    """Refuse to change a trained model's eval outputs unasked, and return advice for the rest."""
    needs_calibration, changed = False, {}
    for layer, name in chosen.items():
        # In a trained model, a layer without statistics is trained even if it cannot show it.
        if layer not in trained and folding.has_statistics(layer):
            continue
        old = (layer.threshold, layer.variance_floor) if isinstance(layer, FilteredNorm) else None
        was_filtering = old is not None and old[0] is not None
        filter_changes = old != (threshold, floor) and (was_filtering or threshold is not None)
        if groups is not None and norm_type(layer) != "group":
            changed[layer] = name
        elif filter_changes and folding.has_statistics(layer):
            needs_calibration = True
        elif filter_changes and (groups is not None or old is not None):
            changed[layer] = name
        elif filter_changes:
            raise UserError(
                f"{describe({layer: name})} is trained but has no running statistics, so a filter "
                "would change its eval outputs; leave it out with convert(model, layers=...) or, "
                "to accept that, call convert(model, threshold=None) first. The model is unchanged"
            )

    notes = []
    if needs_calibration:
        notes.append(
            "the model is trained, and its eval outputs are unchanged. Before more training it "
            "should be calibrated, or train mode will differ from what it learnt: call "
            "trimnorm.calibrate(model, batches)"
        )
    if changed:
        notes.append(
            "eval outputs change, since these trained layers will use their input's statistics, "
            f"not running ones: {describe(changed)}; fine-tune the model"
        )
    return notes


def _swap_class(layer: Norm, settings: Settings, sync: bool, groups: int | None) -> None:
    """Change the layer's class, so that whatever refers to it or to its tensors stays right."""
    stock, eps, attributes = kinds.stock_class(layer), folding.plain_eps(layer), vars(layer)
    assert stock is not None
    activation = layer.activation if isinstance(layer, FilteredNorm) else None
    # Pruning tools may cut the tensors and leave `num_features` behind.
    sizes = [tensor.numel() for tensor in folding.tensors_of(layer).values()]
    channels = sizes[0] if sizes else attributes.get("num_features", 1)

    if norm_type(layer) == "frozen":
        for name in ("weight", "bias"):
            layer.register_parameter(name, nn.Parameter(buffer_slots(layer).pop(name)))
        steps = torch.zeros((), dtype=torch.long, device=layer.weight.device)
        layer.register_buffer("num_batches_tracked", steps)
        attributes.update(
            num_features=channels, momentum=0.1, affine=True, track_running_stats=True
        )

    if groups is not None and not issubclass(stock, nn.GroupNorm):
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            delattr(layer, name)
        for name in ("num_features", "momentum", "track_running_stats"):
            del attributes[name]
        attributes.update(num_channels=channels, num_groups=fitting_groups(channels, groups))
        attributes["_stores_groups"] = 1 < channels <= groups  # see migrations/state_dicts.py
        stock = nn.GroupNorm
        if kinds.is_timm_norm_act(layer):
            stock = sys.modules["timm.layers"].GroupNormAct
            attributes["_fast_norm"] = False  # that class reads it, after a revert

    filtered, synchronised = kinds.filtered_classes()[stock]
    layer.__class__ = synchronised if sync else filtered  # type: ignore[assignment]
    assert isinstance(layer, FilteredNorm)
    attributes[kinds.STOCK_CLASS] = stock
    if isinstance(layer, SyncFilteredBatchNorm):
        attributes.setdefault("process_group", None)
    else:
        attributes.pop("process_group", None)
    is_group = isinstance(layer, nn.GroupNorm)
    layer.eps = eps if is_group else eps / settings.target_std**2
    layer._configure(settings._replace(activation=activation), 1 if is_group else channels)
