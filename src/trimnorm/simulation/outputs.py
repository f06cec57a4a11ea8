"""Measure how far a model's outputs move, each channel on its own scale.

A channel's change is its root mean square error over its deviation in the unchanged model. An
output's change is the 4-norm mean of its channels', so that a few ruined ones show among many. The
model's is that of its worst output.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trimnorm.common import hooks
from trimnorm.common.batches import Forward, call_model, map_tensors
from trimnorm.errors import UserError

FEW_BATCHES = 4  # on which outputs are compared
_MOST_VALUES, _FEWEST_ROWS = 2**20, 128  # kept of each output of a batch
# Class scores bear more change than a regression does: docs/evidence/narrow-formats.md.
_CLASS_SCORE_WEIGHT = 1 / 3
_FEW_CLASSES, _MANY_CLASSES = 5, 100
_MASKED_BELOW = -5e3  # models mask scores with −1e4, −1e9 or the least float


class _View(NamedTuple):
    """One way to read an output as (rows, channels)."""

    path: str
    dim: int
    channels: int
    centred: bool  # without each row's mean, which softmax ignores and GPT-2's logits mostly are
    weight: float


class OutputChange:
    """A score for `sensitivity`: the change in the model's outputs since the first call.

    Args:
        batches: To run the model on.
        forward: Called as `forward(model, batch)`, if given.
        output_sizes: The (channels, values) of the layers' outputs, the latest one last. They tell
            which dimension of an output holds the channels.
        input_widths: How many channels the layers read. An output that is so wide is a hidden
            state, and holds no class scores.
    """

    def __init__(
        self,
        batches: Sequence[object],
        forward: Forward | None,
        output_sizes: Sequence[tuple[int, int]] = (),
        input_widths: Collection[int] = (),
    ) -> None:
        self.batches, self.forward, self.output_sizes = batches, forward, output_sizes
        self.input_widths = input_widths
        self.shapes: list[tuple[str, torch.Size]] | None = None
        self.references: dict[_View, tuple[Tensor, Tensor]] = {}  # values, and channels' variances

    def __call__(self, model: nn.Module) -> float:
        parts, shapes = defaultdict(list), []
        for batch in self.batches:
            # A copy, since a model may overwrite its input.
            outputs = model_outputs(model, map_tensors(Tensor.clone, batch), self.forward)
            for path, output in outputs[-1].items():
                output = torch.view_as_real(output) if output.is_complex() else output
                shapes.append((path, output.shape))
                for view in self._views(path, output):
                    parts[view].append(_rows(output, view))
        found = {view: _comparable(torch.cat(rows), view) for view, rows in parts.items()}

        if self.shapes is None:
            self.shapes = shapes
            self.references = {view: (rows, _variances(rows)) for view, rows in found.items()}
            if not any(rows.isfinite().any() for rows in found.values()):
                raise UserError(
                    "the model's output holds no tensor with finite values to compare; "
                    "pass a forward= that returns the output, or give trimnorm.sensitivity a score="
                )
        if shapes != self.shapes:
            raise UserError(
                "rounding changes the shape of the model's output, so the two cannot be compared; "
                "give trimnorm.sensitivity a score=, or a forward= whose result has a fixed shape"
            )
        worst = 0.0
        for view, (reference, variances) in self.references.items():
            if not reference.is_floating_point():
                # Classes, say. The commonest, such as a background, must not hide the others' ruin.
                others = len(reference) - reference.unique(return_counts=True)[1].max()
                change = (found[view] != reference).sum() / others.clamp(min(len(reference), 10))
            else:
                usable = reference.isfinite()  # a mask may leave −inf
                errors = (found[view] - reference).where(usable, 0).double().square().sum(0)
                change = (errors / usable.sum(0).clamp(min=1) / variances).square().mean() ** 0.25
            worst = max(worst, view.weight * change.nan_to_num(math.inf, math.inf).item())
        return worst

    def _views(self, path: str, output: Tensor) -> list[_View]:
        if not output.numel():
            return []
        if output.dim() < 2 or not output.is_floating_point():
            return [_View(path, 0, 1, False, 1)]
        sizes = {dim: size for dim, size in enumerate(output.shape) if dim}
        # An output that a layer made has that layer's channels, however it was permuted since.
        dims = [dim for dim in sizes if (sizes[dim], output.numel()) in self.output_sizes]
        if path.endswith("logits"):
            # Logits that are pieced together may hold boxes, which would rule each row's mean.
            centrings = [True] if dims else [True, False]
            latest = self.output_sizes[-1][0] if self.output_sizes else None
            dims = dims or [dim for dim in sizes if sizes[dim] == latest]
            dims = dims or [output.dim() - 1 if output.dim() < 4 else 1]
            if views := [
                _View(path, dim, sizes[dim], centred, _CLASS_SCORE_WEIGHT)
                for dim, centred in itertools.product(dims, centrings)
                if sizes[dim] > 1
            ]:
                return views
        if not dims:  # it is pieced together, as boxes and scores are, along any dimension
            return [_View(path, dim, size, False, 1) for dim, size in sizes.items()]
        views = []
        for dim in dims:
            are_classes = sizes[dim] >= _MANY_CLASSES and sizes[dim] not in self.input_widths
            weight = _CLASS_SCORE_WEIGHT if are_classes else 1
            views.append(_View(path, dim, sizes[dim], False, weight))
            if sizes[dim] >= _FEW_CLASSES:
                views.append(_View(path, dim, sizes[dim], True, _CLASS_SCORE_WEIGHT))
        return views


def model_outputs(
    model: nn.Module, batch: object, forward: Forward | None
) -> list[dict[str, Tensor]]:
    """Run a batch. Return the tensors of each call of the model, and last any of `forward`."""
    outputs: list[object] = []
    with ExitStack() as stack:
        if forward is not None:
            hooks.after(stack, model, lambda _, output: outputs.append(output))
        returned = call_model(model, batch, forward)
    if returned is not None or not outputs:
        outputs.append(returned)
    return [dict(_arrays_in(output, "", ())) for output in outputs]


def _arrays_in(value: object, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor or NumPy array in containers and in objects, such as a distribution.

    A cache, such as a language model's keys and values, is no result, and is left out.
    """
    parts: Iterable[tuple[object, object]] = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield path, torch.from_numpy(value.copy())
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, tuple | list):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value):
        parts = [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    elif not callable(value) and not type(value).__name__.endswith("Cache"):
        parts = getattr(value, "__dict__", {}).items()
    for key, part in parts:
        if id(part) not in parents:
            yield from _arrays_in(part, f"{path}.{key}", (*parents, id(value)))


def keep_first(batches: Iterable[object], kept: list[object]) -> Iterator[object]:
    """Yield the batches, and add the first few to `kept`: copies, as a loader may reuse memory."""
    for batch in batches:
        if len(kept) < FEW_BATCHES:
            kept.append(map_tensors(Tensor.clone, batch))
        yield batch


def _rows(output: Tensor, view: _View) -> Tensor:
    """A copy of the output on the CPU, as (rows, channels). Of a large one, only some rows."""
    moved = output.detach().movedim(view.dim, -1) if view.dim else output.detach().reshape(-1, 1)
    count = moved.numel() // view.channels
    # A step that shares no factor with the shape visits every position of every dimension.
    steps = itertools.count(math.ceil(count / max(_MOST_VALUES // view.channels, _FEWEST_ROWS)))
    step = next(step for step in steps if math.gcd(step, count) == 1)
    if step > 1:
        chosen = torch.arange(0, count, step, device=output.device)
        moved = moved[torch.unravel_index(chosen, moved.shape[:-1])]
    is_narrow = output.is_floating_point() and output.itemsize < 4
    return moved.reshape(-1, view.channels).to(
        "cpu", torch.float32 if is_narrow else None, copy=True
    )


def _comparable(rows: Tensor, view: _View) -> Tensor:
    """Turn a mask's values into −inf, so that they set no scale, and centre the rows if asked."""
    if rows.is_floating_point() and (masked := rows < _MASKED_BELOW).any():
        apart = rows[masked].max() < -10 * rows.where(~masked, 0).nan_to_num(0, 0, 0).abs().max()
        # A channel that is far below throughout may be a regression's, and has a scale of its own.
        rows.masked_fill_(masked & apart & (view.centred | ~masked.all(0)), -math.inf)
    if view.centred:
        rows -= rows.where(rows.isfinite(), math.nan).nanmean(1, keepdim=True).nan_to_num()
    return rows


def _variances(rows: Tensor) -> Tensor:
    """The square of the scale on which each channel is judged."""
    values = rows.double().where(rows.isfinite(), math.nan)
    squares = values.square().nanmean(0).nan_to_num()
    variances = (values - values.nanmean(0)).square().nanmean(0).nan_to_num()
    # A handful of rows tells little of a deviation, so then the values' size counts too. A channel
    # that is all but constant may move by a share of a thousandth of its value.
    doubt = 4.0 ** (1 - len(rows))
    variances += (doubt + 1e-6) * squares + doubt * squares[squares > 0].median().nan_to_num()
    # One that is mostly zero, as after a ReLU, has no scale of its own.
    usual = variances[variances > 0].median().nan_to_num(1.0)
    is_silent = ((rows == 0).float().mean(0) > 0.5) | (variances == 0)
    return variances.where(~is_silent, variances.clamp(min=usual))
