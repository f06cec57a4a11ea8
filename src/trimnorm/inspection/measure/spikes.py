"""A bounded history of each step's extremes, and the steps that stand out from it."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimnorm.inspection import record
from trimnorm.inspection.measure.samples import Inputs, data_uri, inputs_of, thumbnails
from trimnorm.inspection.record import SpikeInput, SpikeNote, Suspect, Timeline

STEPS_BEFORE = 32  # judge what is usual, and are kept with a spike
FEWEST_STEPS = 5  # before anything but an inf or NaN can be a spike
LASTING = 4  # steps in a row at a higher level, which then is the usual one
MOST_SPIKES = 8
INPUTS_SHOWN = 8

Key = tuple[str, str]  # a layer's name and a tensor's role


@dataclass(frozen=True)
class Spike:
    """A step at which a tensor jumped far above its usual maximum, or stopped being finite.

    `layer` and `tensor` name the first place where it showed. `args` and `kwargs` are copies of
    what the model was called with, so `model(*spike.args, **spike.kwargs)` replays the batch.
    `ids` are those given to `label` for it, and `suspects` its inputs that are out of scale.
    """

    step: int
    layer: str
    tensor: str
    peak: float
    usual: float
    nonfinite: int
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    ids: list[Any] | None = field(default=None, repr=False)
    suspects: list[Suspect] = field(default_factory=list, repr=False)


@dataclass
class Step:
    """One step's extremes, in the order in which they arose. They may still be on a device."""

    number: int
    first: int  # the index of its first input
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keys: list[Key] = field(default_factory=list)
    peaks: list[Any] = field(default_factory=list)
    nonfinite: list[Any] = field(default_factory=list)
    scale: Tensor | float = 1.0  # of the loss
    scaled: bool = False
    labels: Any = None
    ids: Any = None
    size: int = 0  # of its batch
    sketch: Tensor | None = None  # of its inputs
    padded: bool = False  # its inputs are
    backward_began: bool = False

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.size)

    @property
    def inputs(self) -> Inputs | None:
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
        self.first_nonfinite: record.FirstNonFinite | None = None
        self._recent: deque[_Row] = deque(maxlen=STEPS_BEFORE)
        self._kept: list[tuple[Spike, Step, list[_Row]]] = []
        self._notes: deque[tuple[SpikeNote, range]] = deque(maxlen=length)  # with inputs' indices

    def spikes(self, suspects: list[Suspect]) -> list[Spike]:
        return [
            replace(spike, suspects=_among(suspects, step.indices)) for spike, step, _ in self._kept
        ]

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
            spike = Spike(step.number, layer, role, *figures, step.args, step.kwargs, step.ids)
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
        """The upper decile of recent maxima, which is above their noise, without earlier spikes.

        Those lie further above the median than noise explains. The lower decile shows how wide
        the noise is, however many spikes there are.
        """
        if len(self._recent) < FEWEST_STEPS:
            return np.full(len(self.columns), np.nan)
        recent = self._table(self._recent)
        table = np.sort(recent, 0)  # NaN goes last
        known = np.isfinite(table).sum(0)

        def quantile(share: float, among: np.ndarray) -> np.ndarray:
            return table[(share * (among - 1)).astype(int), np.arange(len(among))]

        median = quantile(0.5, known)
        with np.errstate(all="ignore"):
            reach = median * np.maximum(self.factor, (median / quantile(0.1, known)) ** 2)
        decile = quantile(0.9, known - (table > reach).sum(0))
        return np.where(known >= FEWEST_STEPS, np.fmax(decile, recent[-LASTING:].min(0)), np.nan)

    def _keep(self, spike: Spike, step: Step, row: _Row) -> None:
        self.spike_count += 1
        if spike.nonfinite and self.first_nonfinite is None:
            self.first_nonfinite = {"layer": spike.layer, "tensor": spike.tensor, "batch": row.step}
        self._notes.append((_note(spike), step.indices))
        self._kept.append((spike, step, [*self._recent, row]))
        if len(self._kept) > MOST_SPIKES:
            # The first often causes the rest, so it stays; the mildest of the others goes.
            heights = [math.inf if s.nonfinite else s.peak / s.usual for s, _, _ in self._kept]
            del self._kept[min(range(1, len(heights)), key=lambda i: (heights[i], -i))]

    def record(self, suspects: list[Suspect]) -> record.HistoryFigures:
        return {
            "first_nonfinite": self.first_nonfinite,
            "scaler_overflows": self.scaler_overflows,
            "spike_count": self.spike_count,
            "timeline": self._timeline(self.rows),
            "spikes": [
                {
                    **_note(spike),
                    "suspects": _among(suspects, step.indices),
                    "timeline": self._timeline(rows),
                    "inputs": _largest_inputs(step),
                }
                for spike, step, rows in self._kept
            ],
            "all_spikes": [
                {**note, "suspects": _among(suspects, indices)} for note, indices in self._notes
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


def _note(spike: Spike) -> SpikeNote:
    return {
        "step": spike.step,
        "layer": spike.layer,
        "tensor": spike.tensor,
        "peak": record.json_number(spike.peak),
        "usual": record.json_number(spike.usual),
        "nonfinite": spike.nonfinite,
        "ids": None if spike.ids is None else list(map(str, spike.ids)),
    }


def _among(suspects: list[Suspect], indices: range) -> list[Suspect]:
    start, stop = (
        bisect_left(suspects, end, key=lambda each: each["index"])
        for end in (indices.start, indices.stop)
    )
    return suspects[start:stop]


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
            "id": None if step.ids is None else str(step.ids[row]),
            "peak": record.json_number(peaks[row]),
            "thumbnail": None if pixels is None else data_uri(pixels),
        }
        for row, pixels in zip(rows, thumbnails(inputs, rows), strict=True)
    ]
