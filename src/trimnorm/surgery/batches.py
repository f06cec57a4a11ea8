"""Run a model over a user's batches, and leave its modes, or all its state, as they were."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import buffer_slots, compiler_is_loaded, tree_map_only
from trimnorm.common import hooks
from trimnorm.common.state import in_mode, random_state_kept
from trimnorm.errors import UserError
from trimnorm.layers import SampleGuard
from trimnorm.layers.base import FilteredNorm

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


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Let the model run on copies of its buffers and tallies, and put the random state back."""
    with ExitStack() as stack, random_state_kept({p.device for p in model.parameters()}):
        copies: dict[int, Tensor] = {}

        def copy_buffers(module: nn.Module, *call: Any) -> None:
            buffers, attributes = buffer_slots(module), dict(vars(module))
            for name, buffer in list(buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())
                    stack.callback(put_back, module, name, buffer, attributes)

        def put_back(module: nn.Module, name: str, buffer: Tensor, attributes: dict) -> None:
            # A module that replaces a buffer, as a rotary cache does, notes its length beside it.
            if buffer_slots(module).get(name) is not copies[id(buffer)]:
                vars(module).update(attributes)
            buffer_slots(module)[name] = buffer

        for module in model.modules():
            copy_buffers(module)
            if any(map(nn.parameter.is_lazy, module.buffers(recurse=False))):
                # The layer's own hook has made them by then.
                hooks.before(stack, module, partial(copy_buffers, module), once=True)
            if isinstance(module, SampleGuard):
                stack.callback(vars(module).update, counts=module.counts, flagged=module.flagged)
                module.counts = torch.zeros_like(module.counts)
            if isinstance(module, FilteredNorm):
                stack.callback(vars(module).update, _tally=module._tally, _warned=module._warned)
                module._tally = copy.deepcopy(module._tally)
        yield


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
    if isinstance(x, str):
        given += " (if batches is itself one dict, pass [batches])"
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
