"""Keep a bounded history of each step's extremes, and find the steps that stand out from it."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trimnorm.inspection.measure.samples import Inputs, data_uri, find_inputs, thumbnails
from trimnorm.inspection.record import (
    FirstNonFinite,
    HistoryFigures,
    SpikeFigures,
    SpikeInput,
    SpikeNote,
    Suspect,
    Timeline,
    json_number,
    json_numbers,
)

STEPS_BEFORE = 32  # that set the usual level, and are kept with a spike
FEWEST_STEPS = 5  # before anything but an inf or NaN can be a spike
LASTING = 4  # steps in a row at a higher level, which then is the usual one
MOST_SPIKES = 8  # that are kept with their batches
INPUTS_SHOWN = 8  # of each such batch


@dataclass(frozen=True)
class Spike:
    """A step at which a tensor jumped far above its usual maximum, or stopped being finite.

    Attributes:
        step: Counted from 0.
        layer: The name of the layer in which it first showed; empty for the loss.
        tensor: Which of that layer's tensors: "input", "output", "gradient" or "loss".
        peak: The tensor's largest |value|; inf if any value is not finite.
        usual: The level that it was compared with.
        nonfinite: How many of its values are inf or NaN.
        args: A copy of the model's positional arguments.
        kwargs: A copy of its keyword arguments.
        ids: Those that `Watcher.label` was given for the batch.
        suspects: The batch's suspects, as in `Inspection.to_dict()["suspects"]`.

    Examples:
        >>> spike = watcher.spikes[0]
        >>> output = model(*spike.args, **spike.kwargs)  # replays the batch
    """

    step: int
    layer: str
    tensor: str
    peak: float
    usual: float
    nonfinite: int
    args: tuple[object, ...] = field(repr=False)
    kwargs: dict[str, object] = field(repr=False)
    ids: list[object] | None = field(default=None, repr=False)
    suspects: list[Suspect] = field(default_factory=list, repr=False)


@dataclass
class Step:
    """What a watcher gathers during one training step. Its tensors may be on a GPU."""

    number: int
    first: int  # the index of its first input
    args: tuple[object, ...]
    kwargs: dict[str, object]
    labels: Tensor | list[object] | None = None
    ids: Tensor | list[object] | None = None
    size: int = 0  # of its batch
    summary: Tensor | None = None  # of its inputs, from `Screener.summarise`
    tensors: list[tuple[str, str]] = field(default_factory=list)  # (layer, role), as they arose
    # For each of those tensors, the largest |value| and the number of infs and NaNs.
    extremes: list[tuple[float, int] | tuple[Tensor, Tensor]] = field(default_factory=list)
    scale: Tensor | None = None  # of the loss, under a GradScaler
    backward_began: bool = False

    @property
    def inputs(self) -> Inputs | None:
        """The samples among the model's arguments."""
        return find_inputs([*self.args, self.kwargs])


class _Row(NamedTuple):
    """One step's extremes, with a column for each tensor that was known by then."""

    step: int
    peaks: np.ndarray  # NaN where unknown
    nonfinite: np.ndarray


class History:
    """The extremes of the last `length` steps. A maximum `factor` times the usual is a spike."""

    def __init__(self, length: int, factor: float) -> None:
        self.spike_count = 0
        self.first_nonfinite: FirstNonFinite | None = None
        self._factor = factor
        self._scaler_overflows = 0
        self._columns: dict[tuple[str, str], int] = {}
        self._rows: deque[_Row] = deque(maxlen=length)
        self._recent: deque[_Row] = deque(maxlen=STEPS_BEFORE)
        # Each spike comes with the indices of its inputs. Only the kept ones have their batches.
        self._all: deque[tuple[Spike, range]] = deque(maxlen=length)
        self._kept: list[tuple[Spike, range, list[_Row]]] = []

    def add(
        self,
        step: Step,
        ids: list[object] | None,
        peaks: np.ndarray,
        nonfinite: np.ndarray,
        scale: float,
    ) -> None:
        """Take in a step, with its `ids`, `extremes` and `scale` as they have reached the host."""
        if not step.tensors:
            return
        columns = [self._columns.setdefault(key, len(self._columns)) for key in step.tensors]
        gradient = np.array([role.startswith("gradient") for _, role in step.tensors])
        with np.errstate(all="ignore"):
            peaks = np.where(nonfinite > 0, np.nan, np.where(gradient, peaks / scale, peaks))
        if scale > 1 and nonfinite.any() and not nonfinite[~gradient].any():
            # The scaler overflows on purpose now and then, and skips the step. Once it has
            # backed off to 1 it is not to blame: a NaN loss would otherwise never show.
            self._scaler_overflows += 1
            nonfinite = np.zeros_like(nonfinite)

        row = _Row(step.number, np.full(len(self._columns), np.nan), np.zeros(len(self._columns)))
        np.fmax.at(row.peaks, columns, peaks)
        np.add.at(row.nonfinite, columns, nonfinite)
        usual = self._usual_levels()[columns]
        if nonfinite.any():
            already = bool(self._recent) and self._recent[-1].nonfinite.any()
            stands_out = (nonfinite > 0) & (not already)
        else:
            stands_out = (peaks > self._factor * usual) & (usual > 0)

        if stands_out.any():
            at = int(stands_out.argmax())
            (layer, role), peak = step.tensors[at], math.inf if nonfinite[at] else float(peaks[at])
            figures = peak, float(usual[at]), int(nonfinite[at])
            spike = Spike(step.number, layer, role, *figures, step.args, step.kwargs, ids)
            indices = range(step.first, step.first + step.size)
            self.spike_count += 1
            if spike.nonfinite and self.first_nonfinite is None:
                self.first_nonfinite = {"layer": layer, "tensor": role, "batch": step.number}
            self._all.append((replace(spike, args=(), kwargs={}), indices))
            self._kept.append((spike, indices, [*self._recent, row]))
            if len(self._kept) > MOST_SPIKES:
                # The first often causes the rest, so it stays; the mildest of the others goes.
                heights = [math.inf if s.nonfinite else s.peak / s.usual for s, _, _ in self._kept]
                del self._kept[min(range(1, len(heights)), key=lambda i: (heights[i], -i))]
        self._rows.append(row)
        self._recent.append(row)

    def _usual_levels(self) -> np.ndarray:
        """Return each column's upper decile of recent maxima, without earlier spikes.

        Those lie further above the median than noise explains. The lower decile shows how wide
        the noise is, however many spikes there are.
        """
        if len(self._recent) < FEWEST_STEPS:
            return np.full(len(self._columns), np.nan)
        recent = self._stack([row.peaks for row in self._recent], np.nan)
        ordered = np.sort(recent, 0)  # NaN goes last
        known = np.isfinite(ordered).sum(0)

        def quantile(share: float, among: np.ndarray) -> np.ndarray:
            return ordered[(share * (among - 1)).astype(int), np.arange(len(among))]

        median = quantile(0.5, known)
        with np.errstate(all="ignore"):
            reach = median * np.maximum(self._factor, (median / quantile(0.1, known)) ** 2)
        decile = quantile(0.9, known - (ordered > reach).sum(0))
        return np.where(known >= FEWEST_STEPS, np.fmax(decile, recent[-LASTING:].min(0)), np.nan)

    def _stack(self, rows: Sequence[np.ndarray], filler: float) -> np.ndarray:
        """Stack rows into a table, with `filler` in the columns that a row did not yet have."""
        table = np.full((len(rows), len(self._columns)), filler)
        for target, row in zip(table, rows, strict=True):
            target[: len(row)] = row
        return table

    def spikes(self, suspects: list[Suspect]) -> list[Spike]:
        """Return the kept spikes, each with those of `suspects` that are in its batch."""
        return [replace(spike, suspects=_among(suspects, rows)) for spike, rows, _ in self._kept]

    def record(self, suspects: list[Suspect]) -> HistoryFigures:
        """Return the history for the record. `suspects` are those of all steps, in order."""

        def timeline(rows: Sequence[_Row]) -> Timeline:
            peaks = self._stack([row.peaks for row in rows], np.nan)
            nonfinite = self._stack([row.nonfinite for row in rows], 0)
            return {
                "steps": [row.step for row in rows],
                "series": [
                    {
                        "layer": layer,
                        "tensor": role,
                        "peak": json_numbers(peaks[:, column]),
                        "nonfinite": nonfinite[:, column].tolist(),
                    }
                    for (layer, role), column in self._columns.items()
                ],
            }

        def note(spike: Spike, indices: range) -> SpikeNote:
            return {
                "step": spike.step,
                "layer": spike.layer,
                "tensor": spike.tensor,
                "peak": json_number(spike.peak),
                "usual": json_number(spike.usual),
                "nonfinite": spike.nonfinite,
                "ids": None if spike.ids is None else list(map(str, spike.ids)),
                "suspects": _among(suspects, indices),
            }

        kept: list[SpikeFigures] = []
        for spike, indices, before in self._kept:
            inputs, largest = find_inputs([*spike.args, spike.kwargs]), list[SpikeInput]()
            if inputs is not None and all(x.is_floating_point() and x.numel() for x in inputs):
                peaks = np.array([x.abs().max().item() for x in inputs])
                order = np.argsort(-np.nan_to_num(peaks, nan=np.inf), kind="stable")
                rows = order[:INPUTS_SHOWN].tolist()
                largest += [
                    {
                        "row": row,
                        "id": None if spike.ids is None else str(spike.ids[row]),
                        "peak": json_number(peaks[row]),
                        "thumbnail": None if thumbnail is None else data_uri(thumbnail),
                    }
                    for row, thumbnail in zip(rows, thumbnails(inputs, rows), strict=True)
                ]
            kept.append({**note(spike, indices), "timeline": timeline(before), "inputs": largest})
        return {
            "scaler_overflows": self._scaler_overflows,
            "spike_count": self.spike_count,
            "timeline": timeline(self._rows),
            "spikes": kept,
            "all_spikes": [note(spike, indices) for spike, indices in self._all],
        }


def _among(suspects: list[Suspect], indices: range) -> list[Suspect]:
    """Pick the suspects with these indices from a list that is sorted by index."""
    start, stop = (
        bisect_left(suspects, end, key=lambda each: each["index"])
        for end in (indices.start, indices.stop)
    )
    return suspects[start:stop]
