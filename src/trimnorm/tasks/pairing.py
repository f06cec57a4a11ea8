"""Refuses a loss or a metric that broadcasts, as outputs of (N, 1) do against targets of (N,).

Shapes alone cannot tell, since the function may well squeeze one of the two. So it is tried.
"""

import copy
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trimnorm._torch import tree_map_only
from trimnorm.common.state import random_state_kept
from trimnorm.errors import UserError

Compare = Callable[[Any, Any], Any]

# How torch's own losses complain: some in a warning, and then they go on.
_COMPLAINT = r"(using a )?target size"


@torch.no_grad()
def check_pairing(setting: str, loss: Compare, outputs: Any, targets: Any) -> bool:
    """Returns whether this batch settles it: equal targets hide a wrong pairing."""
    tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    if tensors and outputs.shape == targets.shape:
        return True
    with random_state_kept([targets.device] if tensors else []):
        if complaint := _complaint(loss, outputs, targets):
            raise _refusal(setting, _shapes(outputs, targets) if tensors else complaint)
    return not differ_only_in_form(outputs, targets) or check_order(setting, loss, outputs, targets)


def differ_only_in_form(outputs: Any, targets: Any) -> bool:
    """In dimensions of size one."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return False
    return outputs.shape != targets.shape and outputs.squeeze().shape == targets.squeeze().shape


def check_order(setting: str, function: Compare, outputs: Tensor, targets: Tensor) -> bool:
    """On two samples, since broadcasting them all could exhaust the memory.

    Returns whether two targets differ, without which nothing is learnt.
    """
    others = (targets != targets[0]).reshape(len(targets), -1).any(1).nonzero()
    if len(others) and _ignores_order(function, outputs, targets[[0, int(others[0])]]):
        raise _refusal(setting, _shapes(outputs, targets))
    return bool(len(others))


def _complaint(function: Compare, outputs: Any, targets: Any) -> str | None:
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", _COMPLAINT)
        try:
            copy.deepcopy(function)(*map(_copied, (outputs, targets)))
        except Exception as error:  # any other is for the real call to raise
            if re.match(_COMPLAINT, str(error), re.IGNORECASE):
                return f"tensors of two shapes ({str(error).split('. ')[0]})"
    return None


def _ignores_order(function: Compare, outputs: Tensor, pair: Tensor) -> bool:
    """Whether swapping two targets matters with equal shapes, but not with these."""

    def values(guesses: Tensor) -> list[float]:
        found = []
        for targets in pair.clone(), pair.flip(0):
            with random_state_kept([pair.device]):  # the same draws, should it make any
                found.append(float(copy.deepcopy(function)(guesses.clone(), targets)))
        return found

    # For labels 0 and 1, the first guesses are probabilities and the second logits.
    for error in 0.25, -0.25:
        guesses = pair.double().lerp(pair.flip(0).double(), error).to(outputs.dtype)
        try:
            with warnings.catch_warnings(action="ignore"):
                aligned, given = values(guesses), values(guesses.view(2, *outputs.shape[1:]))
        except Exception:  # it needs these very shapes, or more samples
            continue
        matters = not math.isclose(*aligned, rel_tol=0.01)
        if matters and abs(given[0] - given[1]) < 0.01 * abs(aligned[0] - aligned[1]):
            return True
    return False


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


def _shapes(outputs: Tensor, targets: Tensor) -> str:
    return f"outputs of shape {tuple(outputs.shape)} with targets of shape {tuple(targets.shape)}"


def _refusal(setting: str, compared: str) -> UserError:
    return UserError(
        f"{setting} compares {compared}, which would broadcast into a wrong result; give both "
        "one shape, as by nn.Flatten(0) at the model's end or targets.unsqueeze(1) in the data"
    )
