"""Refuse a user's loss or metric that broadcasts, as outputs of (N, 1) do against targets of (N,).

The shapes alone cannot tell, since the function may squeeze one of the two. So its real call is
watched, and stopped at the operation where outputs and targets meet in shapes that broadcast.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trimnorm.common.batches import Nested, named_tensors
from trimnorm.errors import UserError

Compare = Callable[[Nested, Nested], Nested]  # a loss or a metric, given (outputs, targets)

# These need equal shapes, but most only warn.
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
# These take from a second tensor only its shape, its type or indices.
_BORROWING = {"view_as", "reshape_as", "expand_as", "type_as", "to", "__getitem__"}
_NOT_BROADCASTING = {"matmul", "__matmul__", "einsum", "column_stack"}
_LEAVING_TORCH = {"numpy", "__array__", "tolist"}


def call_unless_broadcasting(
    function: Compare, outputs: Nested, targets: Nested, setting: str
) -> Nested:
    """Return `function(outputs, targets)`. A refusal names the study's `setting`."""
    if isinstance(outputs, Tensor) and outputs.shape == getattr(targets, "shape", None):
        return function(outputs, targets)
    with _BroadcastCheck(outputs, targets, setting):
        return function(outputs, targets)


class _BroadcastCheck(TorchFunctionMode):
    def __init__(self, outputs: Nested, targets: Nested, setting: str) -> None:
        super().__init__()
        self.setting = setting
        self.origins = WeakIdKeyDictionary()  # of each tensor that comes from one side alone
        self.exported: dict[str, torch.Size] = {}  # each side's shape as it last left for NumPy
        for origin, value in ("outputs", outputs), ("targets", targets):
            self.origins.update({tensor: origin for _, tensor in named_tensors(value)})

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        given = named_tensors(args[:1] if name in _BORROWING else (args, kwargs))
        shapes = {self.origins[x]: x.shape for _, x in given if x in self.origins}
        if name in _LEAVING_TORCH:
            self.exported |= shapes
            shapes = self.exported
        if len(shapes) == 2 and name not in _NOT_BROADCASTING:
            ours, theirs = shapes["outputs"], shapes["targets"]
            alike = [n for n in ours if n > 1] == [n for n in theirs if n > 1]
            # Aligned from the right, as broadcasting does; an equal rank is a deliberate pairing.
            crossed = any(a != b for a, b in zip(ours[::-1], theirs[::-1], strict=False))
            if (alike and crossed and len(ours) != len(theirs)) or (
                name in _ELEMENTWISE_LOSSES and ours != theirs and ours.numel() * theirs.numel() > 1
            ):
                verb = "hands NumPy or Python" if name in _LEAVING_TORCH else "compares"
                raise UserError(
                    f"{self.setting} {verb} outputs of shape {tuple(ours)} with targets of shape "
                    f"{tuple(theirs)}, which would broadcast into a wrong result; give both one "
                    "shape first, as by outputs.squeeze(1), or by targets.unsqueeze(1) in the data"
                )
        result = func(*args, **(kwargs or {}))
        if len(shapes) == 1:
            (origin,) = shapes
            self.origins.update({tensor: origin for _, tensor in named_tensors(result)})
        return result
