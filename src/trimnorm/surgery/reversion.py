"""Turn filtered norms back into stock ones, in place."""

from torch import nn

from trimnorm._torch import buffer_slots, child_slots, parameter_slots
from trimnorm.errors import UserError
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery import folding, replacement_check
from trimnorm.surgery.fused import update_fusion
from trimnorm.surgery.kinds import STOCK_CLASS, stock_class
from trimnorm.surgery.selection import Model, describe, named_norms


def revert(model: Model) -> Model:
    """Turn filtered norms into stock ones with the same eval outputs, in place.

    Fusion is undone, and the target moves into γ and β. The norms then pickle, load and run
    without trimnorm. A layer that was built with `activation=` becomes
    `nn.Sequential(norm, activation)` in the same place, so its key `bn.weight` becomes
    `bn.0.weight`. A norm that was frozen comes back trainable.

    Args:
        model: A model with filtered norms, converted or built by hand.

    Returns:
        The same model.

    Raises:
        ValueError: If a layer has no stock equivalent: it filters in eval mode, as a group norm
            does, or it has been called with a residual. The model is then unchanged.

    Examples:
        >>> model = trimnorm.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> type(trimnorm.revert(model)[1])
        <class 'torch.nn.modules.batchnorm.BatchNorm2d'>
    """
    from trimnorm.migrations.pickles import upgrade_fusion

    norms = named_norms(model).items()
    layers = {layer: name for layer, name in norms if isinstance(layer, FilteredNorm)}
    upgrade_fusion(model)
    for layer, name in layers.items():
        if stock_class(layer) is None:
            problem = "is a subclass or has a replaced forward; replace it by hand"
        elif layer.threshold is not None and not folding.has_statistics(layer):
            problem = (
                "has no running statistics, so it filters in eval mode too, which no stock layer "
                "does; to accept other outputs, call convert(model, threshold=None) first"
            )
        elif layer._got_residual:
            problem = (
                "has been called with residual=, which no stock layer takes; add the residual in "
                "your forward instead, and load the weights into that model"
            )
        elif layer.activation is not None and not {"weight", "bias"} <= set(parameter_slots(layer)):
            problem = "has both an activation and a pruned tensor; remove the pruning first"
        else:
            continue
        raise UserError(
            f"cannot revert {describe({layer: name})}: it {problem}. The model is unchanged"
        )
    changes = {
        layer: folding.change_target(name, layer, folding.Target(), keep_function=True)
        for layer, name in layers.items()
    }
    folding.write(model, changes)

    replacement_check.remove(model)
    for layer in layers:
        stock, activation = stock_class(layer), layer.activation
        assert stock is not None
        layer.eps = folding.plain_eps(layer)
        for name in (*layer._ATTRIBUTES, STOCK_CLASS):
            vars(layer).pop(name, None)
        if not issubclass(stock, nn.SyncBatchNorm):
            vars(layer).pop("process_group", None)
        layer.__class__ = stock  # type: ignore[assignment]
        if activation is not None:
            _become_sequential(layer, ACTIVATIONS[activation].module())
    update_fusion(model)
    return model


def _become_sequential(layer: nn.Module, activation: nn.Module) -> None:
    """Turn a stock norm into `nn.Sequential(norm, activation)`.

    The object stays the same, so no index shifts, its hooks still see the activation's output, and
    another model that shares the layer keeps the activation too.
    """
    norm = object.__new__(type(layer))
    nn.Module.__init__(norm)
    for slots in (parameter_slots, buffer_slots, child_slots):
        slots(norm).update(slots(layer))
        slots(layer).clear()
    for name in vars(layer).keys() & {*getattr(norm, "__constants__", ()), "process_group"}:
        vars(norm)[name] = vars(layer).pop(name)
    layer.__class__ = nn.Sequential
    layer.add_module("0", norm.train(layer.training))
    layer.add_module("1", activation.train(layer.training))
