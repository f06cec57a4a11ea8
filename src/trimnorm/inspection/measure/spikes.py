"""A bounded history of each step's extremes, and the steps that stand out from it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimnorm.inspection import record
from trimnorm.inspection.measure.samples import data_uri, inputs_of, listed_ids, thumbnails
from trimnorm.inspection.record import FirstNonFinite, HistoryFigures, SpikeInput, Timeline

STEPS_BEFORE = 32  # judge what is usual, and are kept with a spike
FEWEST_STEPS = 5  # before anything but an inf or NaN can be a spike
MOST_SPIKES = 8
INPUTS_SHOWN = 8

Key = tuple[str, str]  # a layer's name and a tensor's role


@dataclass(frozen=True)
class Spike:
    """A step at which a tensor jumped far above its usual maximum, or stopped being finite.

    `layer` and `tensor` name the first place where it showed. `args` and `kwargs` are copies of
    what the model was called with, so `model(*spike.args, **spike.kwargs)` replays the batch.
    """

    step: int
    layer: str
    tensor: str
    peak: float
    usual: float
    nonfinite: int
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)


@dataclass
class Step:
    """One step's extremes, in the order in which they arose. They may still be on a device."""

    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keys: list[Key] = field(default_factory=list)
    peaks: list[Any] = field(default_factory=list)
    nonfinite: list[Any] = field(default_factory=list)
    scale: Tensor | float = 1.0  # of the loss
    scaled: bool = False
    labels: Any = None
    ids: Any = None

    @property
    def inputs(self) -> Tensor | Sequence[Tensor] | None:
        return inputs_of([*self.args, self.kwargs])


@dataclass(frozen=True)
class _Row:
    step: int
    peaks: np.ndarray  # by column; NaN where unknown
    nonfinite: np.ndarray


class History:
    def __init__(self, length: int, factor: float) -> None:
        self.factor = factor
        self.columns: dict[Key, int] = {}
        self.rows: deque[_Row] = deque(maxlen=length)
        self.spike_count = self.scaler_overflows = 0
        self.first_nonfinite: FirstNonFinite | None = None
        self._recent: deque[_Row] = deque(maxlen=STEPS_BEFORE)
        self._kept: list[tuple[Spike, Step, list[_Row]]] = []

    @property
    def spikes(self) -> list[Spike]:
        return [spike for spike, _, _ in self._kept]

    def add(self, step: Step, peaks: np.ndarray, nonfinite: np.ndarray, scale: float) -> None:
        """Take in a step whose figures have reached the host."""
        if not step.keys:
            return
        columns = np.array([self.columns.setdefault(key, len(self.columns)) for key in step.keys])
        gradient = np.array([role.startswith("gradient") for _, role in step.keys])
        with np.errstate(all="ignore"):
            peaks = np.where(nonfinite > 0, np.nan, np.where(gradient, peaks / scale, peaks))
        if scale > 1 and nonfinite.any() and not nonfinite[~gradient].any():
            # The scaler overflows on purpose now and then, and skips the step. Once it has
            # backed off to 1 it is not to blame: a NaN loss would otherwise never show.
            self.scaler_overflows += 1
            nonfinite = np.zeros_like(nonfinite)

        row = _Row(step.number, np.full(len(self.columns), np.nan), np.zeros(len(self.columns)))
        np.fmax.at(row.peaks, columns, peaks)
        np.add.at(row.nonfinite, columns, nonfinite)
        usual = self._usual()[columns]
        if nonfinite.any():
            already = bool(self._recent) and self._recent[-1].nonfinite.any()
            stands_out = (nonfinite > 0) & (not already)
        else:
            stands_out = (peaks > self.factor * usual) & (usual > 0)
        if stands_out.any():
            at = int(stands_out.argmax())
            peak = math.inf if nonfinite[at] else float(peaks[at])
            figures = peak, float(usual[at]), int(nonfinite[at])
            layer, role = step.keys[at]
            spike = Spike(step.number, layer, role, *figures, step.args, step.kwargs)
            self._keep(spike, step, row)
        self.rows.append(row)
        self._recent.append(row)

    def _table(self, rows: Sequence[_Row], which: str = "peaks") -> np.ndarray:
        table = np.full((len(rows), len(self.columns)), np.nan)
        for target, row in zip(table, rows, strict=True):
            values = getattr(row, which)
            target[: len(values)] = values
        return table

    def _usual(self) -> np.ndarray:
        """The upper decile of recent maxima: above their noise, but below an earlier spike."""
        if len(self._recent) < FEWEST_STEPS:
            return np.full(len(self.columns), np.nan)
        table = np.sort(self._table(self._recent), 0)  # NaN goes last
        known = np.isfinite(table).sum(0)
        decile = table[(0.9 * (known - 1)).astype(int), np.arange(len(known))]
        return np.where(known >= FEWEST_STEPS, decile, np.nan)

    def _keep(self, spike: Spike, step: Step, row: _Row) -> None:
        self.spike_count += 1
        if spike.nonfinite and self.first_nonfinite is None:
            self.first_nonfinite = {"layer": spike.layer, "tensor": spike.tensor, "batch": row.step}
        self._kept.append((spike, step, [*self._recent, row]))
        if len(self._kept) > MOST_SPIKES:
            # The first often causes the rest, so it stays; the mildest of the others goes.
            heights = [math.inf if s.nonfinite else s.peak / s.usual for s in self.spikes]
            del self._kept[min(range(1, len(heights)), key=lambda i: (heights[i], -i))]

    def record(self) -> HistoryFigures:
        return {
            "first_nonfinite": self.first_nonfinite,
            "scaler_overflows": self.scaler_overflows,
            "spike_count": self.spike_count,
            "timeline": self._timeline(self.rows),
            "spikes": [
                {
                    "step": spike.step,
                    "layer": spike.layer,
                    "tensor": spike.tensor,
                    "peak": record.json_number(spike.peak),
                    "usual": record.json_number(spike.usual),
                    "nonfinite": spike.nonfinite,
                    "timeline": self._timeline(rows),
                    "inputs": _largest_inputs(step),
                }
                for spike, step, rows in self._kept
            ],
        }

    def _timeline(self, rows: Sequence[_Row]) -> Timeline:
        peaks = self._table(rows)
        nonfinite = np.nan_to_num(self._table(rows, "nonfinite")).astype(np.int64)
        return {
            "steps": [row.step for row in rows],
            "series": [
                {
                    "layer": layer,
                    "tensor": role,
                    "peak": record.json_numbers(peaks[:, column]),
                    "nonfinite": nonfinite[:, column].tolist(),
                }
                for (layer, role), column in self.columns.items()
            ],
        }


def _largest_inputs(step: Step) -> list[SpikeInput]:
    """The inputs of a spike's batch that hold the largest values."""
    inputs = step.inputs
    if inputs is None or not all(x.is_floating_point() and x.numel() for x in inputs):
        return []
    peaks = torch.tensor([x.abs().max().item() for x in inputs], dtype=torch.float64, device="cpu")
    rows = peaks.argsort(descending=True, stable=True)[:INPUTS_SHOWN].tolist()
    return [
        {
            "row": row,
            "id": None if step.ids is None else str(listed_ids(step.ids)[row]),
            "peak": record.json_number(peaks[row]),
            "thumbnail": None if pixels is None else data_uri(pixels),
        }
        for row, pixels in zip(rows, thumbnails(inputs, rows), strict=True)
    ]
