"""Refuse a user's loss or metric that broadcasts, as outputs of (N, 1) do against targets of (N,).

The shapes alone cannot tell, since the function may squeeze one of the two. So its real call is
watched, and stopped at the operation where outputs and targets meet in shapes that broadcast.
What a metric does in NumPy cannot be watched, so it is also tried on a few rows.
"""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trimnorm.common.batches import named_tensors
from trimnorm.common.state import random_state_kept
from trimnorm.errors import UserError

Compare = Callable[[Any, Any], object]  # a user's loss or metric, given (outputs, targets)

# These need equal shapes, but most only warn.
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
# These take from a second tensor only its shape, its type or indices.
_BORROWING = {"view_as", "reshape_as", "expand_as", "type_as", "to", "__getitem__", "index_select"}
_NOT_BROADCASTING = {"matmul", "__matmul__", "mv", "einsum", "column_stack", "__setitem__"}
_NOT_BROADCASTING |= {"index_add", "index_add_", "index_put", "index_put_", "take"}
_ROWS_TRIED = 256


def call_unless_broadcasting(
    function: Compare, outputs: object, targets: object, setting: str
) -> object:
    """Return `function(outputs, targets)`. A refusal names the study's `setting`."""
    if isinstance(outputs, Tensor) and outputs.shape == getattr(targets, "shape", None):
        return function(outputs, targets)
    with _BroadcastCheck(outputs, targets, setting):
        return function(outputs, targets)


def check_pairing(metric: Compare, outputs: object, targets: object, setting: str) -> None:
    """Refuse a metric that pairs outputs with their targets only if the two have one shape.

    Broadcasting pairs each output with every target, so the targets' order ceases to matter.
    """
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return
    if not _broadcast(outputs.shape, targets.shape):
        return
    step = math.ceil(len(targets) / _ROWS_TRIED)
    given, truth = outputs[::step], targets[::step]
    values = []
    try:
        for guesses in given, given.reshape(truth.shape):
            for ordered in truth, truth.flip(0), truth.roll(1, 0):
                with random_state_kept(), warnings.catch_warnings(action="ignore"):
                    function, *pair = copy.deepcopy((metric, guesses, ordered))
                    values.append(torch.as_tensor(function(*pair), dtype=torch.float64).item())
    except Exception:  # it needs these very shapes, or more rows; a real fault shows in its call
        return
    as_given, alike = (max(part) - min(part) for part in (values[:3], values[3:]))
    if as_given < 0.01 * alike and alike > 1e-4 * abs(values[3]):
        raise _refusal(setting, outputs.shape, targets.shape)


def _broadcast(outputs: torch.Size, targets: torch.Size) -> bool:
    """Whether two shapes hold the same values, but would be paired across their rows."""
    alike = [n for n in outputs if n > 1] == [n for n in targets if n > 1]
    # Aligned from the right, as broadcasting does; an equal rank is a deliberate pairing.
    crossed = any(a != b for a, b in zip(outputs[::-1], targets[::-1], strict=False))
    return alike and crossed and len(outputs) != len(targets)


def _refusal(setting: str, outputs: torch.Size, targets: torch.Size) -> UserError:
    return UserError(
        f"{setting} compares outputs of shape {tuple(outputs)} with targets of shape "
        f"{tuple(targets)}, which would broadcast into a wrong result; give both one shape first, "
        "as by outputs.squeeze(1), or by targets.unsqueeze(1) in the data"
    )


class _BroadcastCheck(TorchFunctionMode):
    def __init__(self, outputs: object, targets: object, setting: str) -> None:
        super().__init__()
        self.setting = setting
        self.origins = WeakIdKeyDictionary()  # of each tensor that comes from one side alone
        for origin, value in ("outputs", outputs), ("targets", targets):
            self.origins.update({tensor: origin for _, tensor in named_tensors(value)})

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        given = named_tensors(args[:1] if name in _BORROWING else (args, kwargs))
        shapes = {self.origins[x]: x.shape for _, x in given if x in self.origins}
        if len(shapes) == 2 and name not in _NOT_BROADCASTING:
            ours, theirs = shapes["outputs"], shapes["targets"]
            unequal = ours != theirs and ours.numel() * theirs.numel() > 1
            if _broadcast(ours, theirs) or (name in _ELEMENTWISE_LOSSES and unequal):
                raise _refusal(self.setting, ours, theirs)
        result = func(*args, **(kwargs or {}))
        if len(shapes) == 1:
            (origin,) = shapes
            self.origins.update({tensor: origin for _, tensor in named_tensors(result)})
        return result
