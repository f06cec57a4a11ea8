"""Run a model over a user's batches, and leave its modes as they were."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import compiler_is_loaded, tree_map_only
from trimnorm.common.state import in_mode
from trimnorm.errors import UserError

Forward = Callable[[Any, Any], Any]  # called as forward(model, batch)


def run_batches(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None = None,
    *,
    train: bool = False,
) -> int:
    """Run the model on each batch without gradients, and return the number of batches.

    Without `forward`, a batch is a tensor, a mapping of the model's keyword arguments, or a tuple
    or list that starts with either; it is moved to the model's device. In train mode, norm layers
    update their running statistics as usual.
    """
    check_batches(batches)
    count = 0
    with in_mode(model, train=train), torch.no_grad(), _uncompiled():
        for batch in batches:
            (forward or _call_on_input)(model, batch)
            count += 1
    if not count:
        raise UserError("batches is empty; pass at least one batch (a generator runs only once)")
    return count


def check_batches(batches: object) -> None:
    if isinstance(batches, Tensor):
        raise UserError(
            f"batches must be an iterable of batches, got one tensor of shape "
            f"{tuple(batches.shape)}; pass [x], or x.split(batch_size)"
        )
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise UserError(
            f"batches must be an iterable such as a DataLoader, got {type(batches).__name__}"
        )


def _uncompiled() -> AbstractContextManager[Any]:
    """A compiled model would not run hooks that were added since."""
    if not compiler_is_loaded():
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def _call_on_input(model: nn.Module, batch: Any) -> Any:
    x = batch[0] if isinstance(batch, tuple | list) and batch else batch
    first = next(itertools.chain(model.parameters(), model.buffers()), None)

    def moved(tensor: Tensor) -> Tensor:
        return tensor if first is None else tensor.to(first.device)

    if isinstance(x, Tensor):
        return model(moved(x))
    given = type(x).__name__
    if isinstance(x, Mapping):
        try:
            inspect.signature(model.forward).bind(**x)
        except TypeError as error:
            given += f" whose keys do not suit the model ({error})"
        else:
            return model(**tree_map_only(Tensor, moved, dict(x)))
    raise UserError(
        "a batch must be a tensor, a dict of the model's arguments, or a tuple that starts with "
        f"either, got {given}; for other batches pass forward=lambda model, batch: ..."
    )
