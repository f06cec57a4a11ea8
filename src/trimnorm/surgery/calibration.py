"""Move a trained model onto filtered statistics without changing its eval outputs."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trimnorm.common.batches import Forward, run_batches
from trimnorm.errors import UserError
from trimnorm.kernels import route
from trimnorm.kernels.contract import COUNT, MEAN, VAR, Inputs
from trimnorm.layers.batch import FilteredBatchNorm
from trimnorm.surgery import folding
from trimnorm.surgery.selection import Model, describe, named_norms


def calibrate(model: Model, batches: Iterable[object], *, forward: Forward | None = None) -> Model:
    """Set the running statistics of a converted model to the filtered ones of some batches.

    γ and β make up for the change, so eval outputs stay as they were, and train mode now agrees
    with them. The model runs in eval mode, and gets its modes back. Group norms need no
    calibration, and a layer that eval mode never calls is left and named in a warning.

    Args:
        model: A trained model that has been through `convert`.
        batches: Tensors, dicts of the model's arguments, or tuples that start with either, of the
            size used in training. With synchronised layers, every rank must pass equally many.
        forward: Called as `forward(model, batch)`, to run the model on any other sort of batch.

    Returns:
        The same model.

    Raises:
        ValueError: If a filtered batch norm lacks γ, β or running statistics, or none gets a
            usable input. The model is then unchanged.

    Examples:
        >>> model = trimnorm.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> model = trimnorm.calibrate(model, [torch.randn(16, 3, 8, 8) for _ in range(4)])
    """
    norms = named_norms(model).items()
    layers = {layer: name for layer, name in norms if isinstance(layer, FilteredBatchNorm)}
    if not layers:
        raise UserError(
            "the model has no filtered batch norm to calibrate; call trimnorm.convert(model) "
            "first (group norms keep no statistics, and need no calibration)"
        )
    for layer, name in layers.items():
        if not folding.has_statistics(layer):
            problem = "has no running statistics to move"
        elif layer.weight is None or layer.bias is None:
            problem = "needs both γ and β to keep its outputs"
        else:
            continue
        raise UserError(
            f"cannot calibrate {describe({layer: name})}: it {problem}; leave it out with "
            "convert(model, layers=...). The model is unchanged"
        )

    # For each layer and channel: the sums of the filtered mean and variance, and of the batches.
    totals: dict[nn.Module, Tensor] = defaultdict(lambda: torch.zeros(3, 1, device="cpu"))

    def accumulate(layer: FilteredBatchNorm, args: tuple, kwargs: dict, output: Tensor) -> None:
        x = args[0] if args else kwargs["input" if "input" in kwargs else "x"]  # timm's is "x"
        _, stats = route.normalise(Inputs(x), layer._settings(), group=layer._group())
        mean, var, count = stats.detach().cpu().double()[[MEAN, VAR, COUNT]]
        usable = mean.isfinite() & var.isfinite() & (count > 1)
        terms = torch.stack([mean, var, torch.ones_like(mean)])
        totals[layer] = totals[layer] + torch.where(usable, terms, 0)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(accumulate, with_kwargs=True))
        run_batches(model, batches, forward)

    missed = {layer: name for layer, name in layers.items() if not totals[layer][2].any()}
    if missed:
        reason = "got no finite input with at least two values per channel in eval mode"
        if len(missed) == len(layers):
            raise UserError(f"the filtered norms {reason}; check the batches and forward=")
        warnings.warn(f"not calibrated, since they {reason}: {describe(missed)}", stacklevel=2)
    changes = {
        layer: folding.change_statistics(layer, *(totals[layer][:2] / totals[layer][2]))
        for layer in layers
        if layer not in missed
    }
    folding.write(model, changes)
    return model
