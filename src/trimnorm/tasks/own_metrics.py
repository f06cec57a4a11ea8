"""A user's metrics, each computed from the whole validation set's outputs and targets."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trimnorm.common.batches import map_tensors, named_tensors
from trimnorm.common.replica import Replica
from trimnorm.common.user_code import UserFunction
from trimnorm.errors import UserError
from trimnorm.tasks.broadcasting import Compare, call_unless_broadcasting, check_pairing


class MetricError(Exception):
    """A user's metric has raised its `__cause__`."""


def metric_function(name: str, reference: str, base: Path) -> UserFunction:
    """Find the function of the study's table [metrics.NAME]."""
    return UserFunction(f"metrics.{name}.function", reference, base)


def load_comparison(function: UserFunction) -> Compare:
    """Load a loss or a metric. A class, such as nn.L1Loss, is built first."""
    loaded = function.load()
    if isinstance(loaded, type):
        return function.call({})
    function.check_call("(outputs, targets)", 2, {})
    return loaded


class OwnMetrics:
    """A task hands it what it predicts during an evaluation, and `take` then scores that."""

    def __init__(self, references: Mapping[str, str], base: Path) -> None:
        self.functions = {n: metric_function(n, given, base) for n, given in references.items()}
        self._loaded = {name: load_comparison(found) for name, found in self.functions.items()}
        self._batches: list[tuple[object, object]] = []
        self._whole: tuple[object, object] | None = None

    def add_batch(self, outputs: object, targets: object) -> None:
        """Keep a validation batch's results, on the CPU."""
        if self.functions:
            self._batches.append(map_tensors(_kept, (outputs, targets)))

    def add_whole(self, outputs: object, targets: object) -> None:
        """Keep the results of a task that has gathered every rank's itself."""
        if self.functions:
            self._whole = copy.deepcopy((outputs, targets))

    def take(self, replica: Replica) -> dict[str, float]:
        """Score and forget the results. Every rank does, so that a mistake stops them all."""
        if not self.functions:
            return {}
        batches, whole, self._batches, self._whole = self._batches, self._whole, [], None
        if whole is None:
            batches = [batch for shard in replica.gather(batches) for batch in shard]
            whole = _joined([b[0] for b in batches]), _joined([b[1] for b in batches])
        return {name: self._score(name, *whole) for name in self.functions}

    def _score(self, name: str, outputs: object, targets: object) -> float:
        function, setting = self._loaded[name], self.functions[name].setting
        check_pairing(function, outputs, targets, setting)
        try:
            # Copies, since it may sort them in place.
            value = call_unless_broadcasting(function, *copy.deepcopy((outputs, targets)), setting)
        except UserError:
            raise
        except Exception as error:
            if all(tensor.isfinite().all() for _, tensor in named_tensors(outputs)):
                # Its traceback then starts at the call of the user's function.
                error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
                raise MetricError(f"{setting} raised {type(error).__name__}: {error}") from error
            return math.nan  # the model is at fault, not the metric
        if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, int | float):
            return float(value)
        given = f"values of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise UserError(
            f"{setting} returned {given:.60}; return one number for the whole validation set"
        )


def _kept(tensor: Tensor) -> Tensor:
    """In a form that NumPy takes. A model that squeezes a batch of one leaves no dimension."""
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return torch.atleast_1d(tensor.to("cpu", torch.float32 if narrow else None, copy=True))


def _joined(parts: list) -> object:
    """Join batches into one, through the tuples and dicts that they may be made of."""
    first = parts[0]
    if isinstance(first, Tensor):
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise UserError(
                "[metrics] needs the validation batches joined, but one sample's outputs or "
                f"targets have the shapes {' and '.join(map(str, sorted(shapes)[:2]))}; give all "
                "one shape, and call squeeze() only with a dimension"
            )
        return torch.cat(parts)
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if not isinstance(first, tuple | list):
        return None if first is None else parts
    if all(isinstance(item, str | bytes) for item in first):  # these stack as a sequence
        return [item for part in parts for item in part]
    columns: list = [_joined(list(column)) for column in zip(*parts, strict=True)]
    return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
