"""Move a trained model onto filtered statistics without changing its eval function."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm.errors import UserError
from trimnorm.kernels import route
from trimnorm.kernels.contract import COUNT, MEAN, VAR, Inputs
from trimnorm.layers.batch import FilteredBatchNorm
from trimnorm.surgery import folding
from trimnorm.surgery.batches import Forward, run_batches
from trimnorm.surgery.kinds import channel_count
from trimnorm.surgery.selection import Model, label, listed, norms_of_type


def calibrate(model: Model, batches: Iterable[Any], *, forward: Forward | None = None) -> Model:
    """Set the running statistics to the filtered ones of `batches`; return the model.

    γ and β make up for the move, so eval outputs stay as they were, and train mode now agrees with
    them. The model runs in eval mode, and gets its modes back. After an error it is as it was.

    Args:
        batches: tensors, or tuples whose first item is the input, of the size used in training.
            With synchronised layers, every rank must pass the same number of them.
        forward: `lambda model, batch: ...`, to run the model on any other sort of batch.
    """
    layers = norms_of_type(model, FilteredBatchNorm)
    _check_calibratable(layers)
    averages = {layer: _Average(layer) for layer in layers}
    with ExitStack() as hooks:
        for layer, average in averages.items():
            hooks.enter_context(layer.register_forward_hook(average, with_kwargs=True))
        run_batches(model, batches, forward)

    missed = [label(layers[layer], layer) for layer in layers if not averages[layer].counts.any()]
    if missed:
        reason = "got no finite input with at least two values per channel in eval mode"
        if len(missed) == len(layers):
            raise UserError(f"the filtered norms {reason}; check the batches and forward=")
        warnings.warn(f"not calibrated, since they {reason}: {listed(missed)}", stacklevel=2)
    changes: dict[nn.Module, folding.Values] = {
        layer: folding.recentred(layer, *(average.sums / average.counts))
        for layer, average in averages.items()
        if average.counts.any()
    }
    folding.write(model, changes)
    return model


def _check_calibratable(layers: dict[FilteredBatchNorm, str]) -> None:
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
            f"cannot calibrate {label(name, layer)}: it {problem}; leave it out with "
            "convert(model, layers=...). The model is unchanged"
        )


class _Average:
    """A forward hook that sums μ′ and v′ of a layer's inputs, as training would find them."""

    def __init__(self, layer: FilteredBatchNorm) -> None:
        self.sums = torch.zeros(2, channel_count(layer), dtype=torch.float64, device="cpu")
        self.counts = torch.zeros_like(self.sums[0])
        training, layer.training = layer.training, True
        self.group = layer._group()
        layer.training = training

    def __call__(self, layer: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        x = args[0] if args else kwargs["input" if "input" in kwargs else "x"]
        _, stats = route.normalise(Inputs(x), layer._settings(), group=self.group)
        stats = stats.detach().cpu().double()
        moments = stats[[MEAN, VAR]]
        usable = moments.isfinite().all(0) & (stats[COUNT] > 1)
        self.sums += torch.where(usable, moments, 0)
        self.counts += usable
