"""An inspection's record, which is also its JSON format, and the ways to look things up in it.

A number that is not finite is stored as None; the types say so where ordinary data gives one.
Shares run from 0 to 1. Files of earlier releases must open, so a new key is `NotRequired`.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, SupportsFloat, TypedDict, TypeGuard, get_args

import numpy as np

FORMAT_VERSION = 1

Label = int | str  # an input's class
Level = Literal["good", "note", "warn", "bad"]
Mode = Literal["eval", "train", "training"]  # the last is a watcher's
Reason = Literal["too large", "too small", "not finite"]
Verdict = Literal["unknown", "gaussian", "mild", "swayed"]  # by rising severity
FitVerdict = Literal["fits", "unknown", "too coarse", "loses small values", "overflows"]  # likewise

REASONS: tuple[Reason, ...] = get_args(Reason)
LOSS = "loss"  # the role of a watcher's loss, which belongs to no layer


class Histogram(TypedDict):
    start: float
    step: float
    counts: list[int]


class ThresholdEffect(TypedDict):
    threshold: float
    tail_fraction: float  # the share that it drops
    gaussian_tail_fraction: float
    mean_shift: float  # of the channel that moves most, in deviations
    std_ratio: float  # filtered over unfiltered, in the median channel
    worst_std_ratio: float  # in the worst channel and batch


class TailFigures(TypedDict):
    channels: int
    values: int  # finite ones, in all batches
    values_per_batch: int  # of one channel, at most
    nonfinite: int
    max_z: float | None
    tail_fraction: float
    mean: list[float | None]  # this and the next eight are by channel
    std: list[float | None]
    skew: list[float | None]
    kurtosis: list[float | None]
    channel_max_z: list[float | None]
    channel_tail_fraction: list[float | None]
    mean_shift: list[float | None]
    std_ratio: list[float | None]
    worst_std_ratio: list[float | None]
    dead: list[int]  # this and the next are channels' numbers
    nearly_constant: list[int]
    thresholds: list[ThresholdEffect]
    z_histogram: Histogram


class FormatFit(TypedDict):
    overflow: float  # this and the next two are shares of the values
    underflow: float
    subnormal: float
    snr_db: float | None  # None where rounding loses nothing
    values_used: int
    values_available: int
    best_scale: float  # a power of two
    best_snr_db: float | None
    scaled_underflow: NotRequired[float]  # this and the next, with the largest value just in range
    scaled_snr_db: NotRequired[float | None]
    verdict: NotRequired[FitVerdict]  # without a scale; this and the next are added by `judge`
    scaled_verdict: NotRequired[FitVerdict]


class FormatFigures(TypedDict):
    zero_fraction: float
    exponent_histogram: Histogram
    formats: dict[str, FormatFit]


class PeakFigures(TypedDict):
    value: float  # the one of largest size, with its sign
    median: float  # of |value|, zeros aside
    ratio: float | None
    index: int | None  # of its input; None where the tensor's rows are not inputs
    id: str | None
    channel: int
    position: list[int]  # this and the next do not count padding, and are empty without an index
    grid: list[int]


class TensorFigures(TailFigures, FormatFigures):
    """Of one tensor of one layer."""

    peak: NotRequired[PeakFigures | None]  # None without a finite value other than zero


class TopInput(TypedDict):
    index: int  # in the order seen
    id: str | None
    label: Label | None
    channel: int
    z: float
    outliers: int
    position: list[int]  # in the feature map, whose shape is `grid`
    grid: list[int]


class TopClass(TypedDict):
    label: Label
    share: float  # of the channel's outliers
    even_share: float  # what an even spread would give


class WorstChannel(TypedDict):
    channel: int
    max_z: float
    outliers: int
    top_inputs: list[TopInput]
    top_inputs_share: float | None  # None without outliers
    even_share: float
    top_class: TopClass | None


class CauseFigures(TypedDict):
    top_inputs: list[TopInput]
    worst_channels: list[WorstChannel]


class Layer(TypedDict):
    name: str
    type: str
    batch_norm: bool
    filtering: bool
    tensors: dict[str, TensorFigures]  # by role: "output", "gradient", "output[0].logits"
    verdict: NotRequired[Verdict]  # added by `judge`


class LayerWithInput(Layer, TensorFigures, CauseFigures):
    """A layer that got a floating-point input has that tensor's figures as its own."""


class Suspect(TypedDict):
    index: int  # in the order seen
    id: str | None
    reason: Reason
    size: float | None  # over the typical; None while there are too few inputs to have one


class Screening(TypedDict):
    judged: int  # inputs; 0 if they are not floats, or too few
    isolated: int  # inputs that are not suspect, but hold a value far beyond the usual range
    widths_vary: bool  # dimension 1 does, so each input was taken as one channel


class GuardFigures(TypedDict):
    limit: float
    has_learnt: bool
    shrunk: int | None  # this and the next are inputs; None from a watcher
    repaired: int | None


class Series(TypedDict):
    layer: str
    tensor: str
    peak: list[float | None]  # this and the next are by step
    nonfinite: list[int]


class Timeline(TypedDict):
    steps: list[int]
    series: list[Series]


class SpikeInput(TypedDict):
    row: int  # in its batch
    id: str | None
    peak: float | None
    thumbnail: str | None  # a data URI


class SpikeNote(TypedDict):
    step: int
    layer: str
    tensor: str
    peak: float | None
    usual: float | None
    nonfinite: int
    ids: NotRequired[list[str] | None]  # of its batch
    suspects: NotRequired[list[Suspect]]  # in its batch


class SpikeFigures(SpikeNote):
    timeline: Timeline  # up to its step
    inputs: list[SpikeInput]


class FirstNonFinite(TypedDict):
    layer: str | None  # None for the model's own input
    tensor: str
    batch: int  # or step


class HistoryFigures(TypedDict, total=False):
    first_nonfinite: FirstNonFinite | None
    steps: int  # this and the rest come from a watcher only
    every: int
    scaler_overflows: int
    spike_count: int
    timeline: Timeline
    spikes: list[SpikeFigures]  # the first and the largest
    all_spikes: list[SpikeNote]  # the latest `history` of them


class Finding(TypedDict):
    kind: str  # for programs to tell findings apart
    level: Level
    title: str
    text: str
    action: str
    layers: list[str]
    code: str | None


class Record(HistoryFigures):
    format_version: NotRequired[int]  # this and the next are added by `judge`
    findings: NotRequired[list[Finding]]
    model: str
    batch_norms: int  # in the whole model
    filterable: NotRequired[bool]  # it has batch norms, or norms that filter already
    threshold: float
    batches: int
    inputs: int
    layers: list[Layer]
    layers_not_run: list[str]
    layers_with_padding: NotRequired[list[str]]  # there was a mask, but it fitted no dimension
    thumbnails: dict[str, str]  # data URIs, by the input's index
    mode: Mode
    suspects: NotRequired[list[Suspect]]
    screening: NotRequired[Screening]
    guard: NotRequired[GuardFigures | None]  # the model's first SampleGuard
    plain_batches: NotRequired[bool]  # the model took each as it came; all can be reread and joined


def json_number(value: SupportsFloat) -> Any:
    return float(value) if math.isfinite(value) else None


def json_numbers(values: np.ndarray) -> list[float | None]:
    finite = np.isfinite(values)
    return (values if finite.all() else np.where(finite, values, np.array(None))).tolist()


def has_input(layer: Layer) -> TypeGuard[LayerWithInput]:
    return "formats" in layer


def layers_with_input(record: Record) -> list[LayerWithInput]:
    return list(filter(has_input, record["layers"]))


def tensors_of(layer: Layer) -> dict[str, TensorFigures]:
    return {"input": layer, **layer["tensors"]} if has_input(layer) else layer["tensors"]


def suspects_for(record: Record, reason: Reason) -> list[Suspect]:
    """Worst first."""
    found = [each for each in record.get("suspects", []) if each["reason"] == reason]
    sign = {"too large": -1, "too small": 1, "not finite": 0}[reason]
    return sorted(found, key=lambda each: sign * (each["size"] or 0))


def kind_of(role: str) -> str:
    if role == LOSS:
        return LOSS
    return "gradients" if role.startswith("gradient") else "activations"


def fits_of(record: Record) -> dict[tuple[str, str], list[tuple[str, FormatFit]]]:
    """By kind of tensor and format: each such tensor's fit, after its layer's name."""
    fits: dict[tuple[str, str], list[tuple[str, FormatFit]]] = {}
    for layer in record["layers"]:
        for role, tensor in tensors_of(layer).items():
            for format, fit in tensor["formats"].items():
                fits.setdefault((kind_of(role), format), []).append((layer["name"], fit))
    return fits


def worst_verdict(
    fits: Sequence[tuple[str, FormatFit]], terms: Literal["verdict", "scaled_verdict"]
) -> FitVerdict:
    """Files of the first release have none."""
    verdicts = (fit.get(terms, "unknown") for _, fit in fits)
    return max(verdicts, key=get_args(FitVerdict).index, default="unknown")


def peaks_of(record: Record) -> list[tuple[str, str, PeakFigures]]:
    """Each activation's peak after its layer's name and its role, the largest ratio first."""
    peaks = [
        (layer["name"], role, peak)
        for layer in record["layers"]
        for role, tensor in tensors_of(layer).items()
        if (peak := tensor.get("peak")) and kind_of(role) == "activations"
    ]
    return sorted(peaks, key=lambda each: -(each[2]["ratio"] or 0))


def at_threshold(tensor: TailFigures, threshold: float) -> ThresholdEffect:
    return next(row for row in tensor["thresholds"] if row["threshold"] == threshold)


def largest(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
