"""The types of an inspection's record, which is also its JSON format, and look-ups in it.

A number that is not finite is stored as None; the types say so where ordinary data gives one.
Shares run from 0 to 1. `Inspection.load` checks a file against these types, so a change to them
needs a new `FORMAT_VERSION` and a step in `migrations/inspections.py`.
"""

import math
from collections.abc import Iterable
from typing import Final, Literal, NotRequired, SupportsFloat, TypeGuard, get_args

import numpy as np
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

FORMAT_VERSION = 2

Label = int | str  # an input's class
Level = Literal["good", "note", "warn", "bad"]  # these three are in order of rising severity
Verdict = Literal["unknown", "gaussian", "mild", "swayed"]  # the page calls the last heavy-tailed
FitVerdict = Literal["fits", "unknown", "too coarse", "loses small values", "overflows"]
Reason = Literal["too large", "too small", "not finite"]

REASONS: tuple[Reason, ...] = get_args(Reason)
LOSS = "loss"  # the role of a watcher's loss, which belongs to no layer
# The keys of `TailFigures` that hold a number for each channel.
CHANNEL_LISTS: Final = (
    "mean",
    "std",
    "skew",
    "kurtosis",
    "channel_max_z",
    "channel_tail_fraction",
    "mean_shift",
    "std_ratio",
    "worst_std_ratio",
)

ByChannel = list[float | None]


class Histogram(TypedDict):
    """Counts in bins of equal width, of which the first begins at `start`."""

    start: float
    step: float
    counts: list[int]


class ThresholdEffect(TypedDict):
    """What leaving out the values beyond `threshold` deviations does to a tensor's statistics."""

    threshold: float
    tail_fraction: float  # the share that is left out
    gaussian_tail_fraction: float
    mean_shift: float | None  # of the channel that moves most, in deviations
    std_ratio: float | None  # filtered over unfiltered, in the median channel
    worst_std_ratio: float | None  # in the worst channel and batch


class TailFigures(TypedDict):
    """A tensor's moments and outliers. The lists by channel are absent only under `omitted`."""

    channels: int
    values: int  # finite ones, in all batches
    values_per_batch: int  # of one channel, at most
    nonfinite: int
    max_z: float | None
    tail_fraction: float
    top_kurtosis: float | None
    mean: NotRequired[ByChannel]
    std: NotRequired[ByChannel]
    skew: NotRequired[ByChannel]
    kurtosis: NotRequired[ByChannel]  # a Gaussian's is 3; a constant channel has none
    channel_max_z: NotRequired[ByChannel]
    channel_tail_fraction: NotRequired[ByChannel]
    mean_shift: NotRequired[ByChannel]  # how far filtering moves the mean, in deviations
    std_ratio: NotRequired[ByChannel]  # what filtering multiplies the deviation by, on average
    worst_std_ratio: NotRequired[ByChannel]  # the same in the worst batch
    dead: list[int]  # channels whose variance is at most the layer's eps
    nearly_constant: list[int]  # channels that are flat but for their outliers
    thresholds: list[ThresholdEffect]
    z_histogram: Histogram


class FormatFit(TypedDict):
    """What rounding to one number format, with saturation, does to one tensor."""

    overflow: float  # the share of the values that lie beyond its range
    underflow: float  # the share that round to zero, not counting those of dead channels
    subnormal: float
    snr_db: float | None  # None where rounding loses nothing
    values_used: int
    values_available: int
    best_scale: float  # of the powers of two within 0.1 dB of the best, the nearest to 1
    best_snr_db: float | None
    verdict: FitVerdict
    # With the power of two that puts the largest value just within range:
    scaled_underflow: float | None  # None if it was not measured
    scaled_snr_db: float | None
    scaled_verdict: FitVerdict


class FormatFigures(TypedDict):
    """How a tensor's values are spread over the exponents, and how they fit each format."""

    zero_fraction: float
    exponent_histogram: Histogram
    formats: dict[str, FormatFit]


class PeakFigures(TypedDict):
    """A tensor's value of largest size, and where it lies. Positions do not count padding."""

    value: float
    median: float  # of |value|, without zeros and dead channels
    ratio: float | None
    index: int | None  # of its input; None where the tensor's rows are not the inputs
    id: str | None
    channel: int
    position: list[int]  # in the feature map; empty without an index
    grid: list[int]  # the feature map's shape


class TensorFigures(TailFigures, FormatFigures):
    """All that is measured of one tensor of one layer."""

    peak: PeakFigures | None  # None without a finite value other than zero


class TopInput(TypedDict):
    """An input's value of largest |z| in one channel."""

    index: int  # in the order seen
    id: str | None
    label: Label | None
    channel: int
    z: float
    outliers: int  # that this input has in this channel
    position: list[int]  # in the feature map
    grid: list[int]  # the feature map's shape


class TopClass(TypedDict):
    """The class that gives most of a channel's outliers."""

    label: Label
    share: float  # of those outliers
    even_share: float  # of the inputs


class WorstChannel(TypedDict):
    """One of a layer's channels of largest |z|, and the inputs behind its outliers."""

    channel: int
    max_z: float
    mean: float | None
    std: float | None
    skew: float | None
    kurtosis: float | None
    outliers: int
    top_inputs: list[TopInput]
    top_inputs_share: float | None  # of the outliers; None if there are none
    even_share: float  # the top inputs' share of all inputs
    top_class: TopClass | None


class CauseFigures(TypedDict):
    """Which inputs give a layer its outliers."""

    top_inputs: list[TopInput]
    worst_channels: list[WorstChannel]


class LayerBase(TypedDict):
    """What every layer's entry has."""

    name: str
    type: str
    batch_norm: bool
    filtering: bool
    variance_floor: float | None  # of a layer that filters
    verdict: Verdict  # on its input's tails
    tensors: dict[str, TensorFigures]  # by role: "output", "gradient", "output[0].logits"


class LayerWithInput(LayerBase, TensorFigures, CauseFigures):
    """A layer that got a floating-point input has that tensor's figures as its own."""


class LayerWithoutInput(LayerBase):
    """A layer that got no floating-point input, such as an embedding. The lists are empty."""

    max_z: None
    tail_fraction: None
    kurtosis: ByChannel
    top_inputs: list[TopInput]


Layer = LayerWithInput | LayerWithoutInput


class Suspect(TypedDict):
    """An input that is probably broken."""

    index: int  # in the order seen
    id: str | None
    reason: Reason
    size: float | None  # over the usual size; None while there are too few inputs to have one
    channel: int | None  # or column; None if no single one is at fault
    value: float | None  # that channel's most extreme; None also for a NaN or an inf


class Gap(TypedDict):
    """A table's column whose value is missing so often that its rows are not suspects for it."""

    channel: int
    share: float  # of the rows
    marker: float | None  # what stands in the gaps, such as −9999; None for NaN


class Screening(TypedDict):
    """How the inputs were checked for suspects."""

    judged: int  # inputs; 0 if they are not floats, or too few
    isolated: int  # inputs that are no suspects, but hold a value far beyond the usual range
    channel_dim: int  # of the inputs, along which `channel` counts: 1 or −1
    gaps: list[Gap]
    widths_vary: bool  # that dimension varies or is huge, so each input was taken as one channel


class GuardFigures(TypedDict):
    """The model's own sample guard. Its counts of inputs are None if they were not taken."""

    limit: float
    has_learnt: bool
    shrunk: int | None
    repaired: int | None


class Series(TypedDict):
    """One tensor's largest |value|, and its count of infs and NaNs, at each step."""

    layer: str
    tensor: str
    peak: list[float | None]
    nonfinite: list[int]


class Timeline(TypedDict):
    """The extremes of every watched tensor over some steps."""

    steps: list[int]
    series: list[Series]


class SpikeInput(TypedDict):
    """One of the inputs with the largest values in a spike's batch."""

    row: int  # in its batch
    id: str | None
    peak: float | None
    thumbnail: str | None  # a data URI


class SpikeNote(TypedDict):
    """A spike, where it first showed, and the ids and suspects of its batch."""

    step: int
    layer: str
    tensor: str
    peak: float | None
    usual: float | None
    nonfinite: int
    ids: list[str] | None
    suspects: list[Suspect]


class SpikeFigures(SpikeNote):
    """A spike that is kept in full."""

    timeline: Timeline  # up to its step
    inputs: list[SpikeInput]


class FirstNonFinite(TypedDict):
    """Where the first inf or NaN appeared."""

    layer: str | None  # None for the model's own input
    tensor: str
    batch: int  # or step


class HistoryFigures(TypedDict):
    """What a watcher keeps of every step."""

    scaler_overflows: int
    spike_count: int
    timeline: Timeline
    spikes: list[SpikeFigures]  # the first and the largest
    all_spikes: list[SpikeNote]  # the latest `history` of them


class Finding(TypedDict):
    """One thing that the user should know, in words."""

    kind: str  # for programs to tell findings apart
    level: Level
    title: str
    text: str
    action: str  # empty if it calls for none; only findings with an action are in the summary
    layers: list[str]
    code: str | None  # that carries out the action


class RecordBase(TypedDict):
    """What both `inspect` and a watcher record."""

    format_version: int
    omitted: NotRequired[str]  # in a large model's file: what `save` left out or rounded
    findings: list[Finding]
    model: str
    batch_norms: int  # in the whole model
    filterable: bool  # it has batch norms, or norms that filter already
    threshold: float
    batches: int  # with full statistics
    inputs: int  # in those batches
    layers: list[Layer]  # in the order of their first call
    layers_not_run: list[str]
    layers_with_padding: list[str]  # there was a mask, but it fitted no dimension
    thumbnails: dict[str, str]  # data URIs, by the input's index
    suspects: list[Suspect] | None  # None in a file for which the inputs were not checked
    screening: Screening
    guard: GuardFigures | None
    first_nonfinite: FirstNonFinite | None
    plain_batches: bool  # they are tensors of one shape that can be read again


class InspectRecord(RecordBase):
    """The record of `inspect`."""

    mode: Literal["eval", "train"]


class WatchRecord(RecordBase, HistoryFigures):
    """The record of a watcher."""

    mode: Literal["training"]
    steps: int
    every: int


Record = InspectRecord | WatchRecord


def finding(
    kind: str,
    level: Level,
    title: str,
    text: str,
    *,
    action: str = "",
    layers: Iterable[str] = (),
    code: str | None = None,
) -> Finding:
    """Make a finding. Give an `action` only if the user should act: it puts it in the summary."""
    return Finding(
        kind=kind, level=level, title=title, text=text, action=action, layers=[*layers], code=code
    )


def json_number(value: SupportsFloat) -> float | None:
    """Convert a number for the record, in which None stands for an inf or NaN."""
    return float(value) if math.isfinite(value) else None


def json_numbers(values: np.ndarray) -> list[float | None]:
    """Convert a vector as `json_number` converts each of its values."""
    finite = np.isfinite(values)
    return (values if finite.all() else np.where(finite, values, np.array(None))).tolist()


def largest(values: Iterable[float | None]) -> float | None:
    """Return the largest of the values that are not None."""
    return max((value for value in values if value is not None), default=None)


def has_input(layer: Layer) -> TypeGuard[LayerWithInput]:
    """Tell whether the layer got a floating-point input."""
    return "formats" in layer


def layers_with_input(record: Record) -> list[LayerWithInput]:
    """List the layers that got a floating-point input."""
    return list(filter(has_input, record["layers"]))


def tensors_of(layer: Layer) -> dict[str, TensorFigures]:
    """Return the figures of each of a layer's tensors by role, starting with "input"."""
    return {"input": layer, **layer["tensors"]} if has_input(layer) else layer["tensors"]


def kind_of(role: str) -> str:
    """Sort a tensor's role into "activations", "gradients" or "loss"."""
    if role == LOSS:
        return LOSS
    return "gradients" if role.startswith("gradient") else "activations"


def suspects_for(record: Record, reason: Reason) -> list[Suspect]:
    """List the suspects that have this reason, the worst first."""
    found = [each for each in record["suspects"] or [] if each["reason"] == reason]
    sign = {"too large": -1, "too small": 1, "not finite": 0}[reason]
    return sorted(found, key=lambda each: sign * (each["size"] or 0))


def fits_of(record: Record) -> dict[tuple[str, str], list[tuple[str, FormatFit]]]:
    """Group every tensor's (layer name, fit) by the kind of tensor and the format's name."""
    fits: dict[tuple[str, str], list[tuple[str, FormatFit]]] = {}
    for layer in record["layers"]:
        for role, tensor in tensors_of(layer).items():
            for format, fit in tensor["formats"].items():
                fits.setdefault((kind_of(role), format), []).append((layer["name"], fit))
    return fits


def worst_verdict(fits: Iterable[tuple[str, FormatFit]], *, scaled: bool) -> FitVerdict:
    """Return the most severe verdict in a group from `fits_of`, with or without scales."""
    verdicts = (fit["scaled_verdict"] if scaled else fit["verdict"] for _, fit in fits)
    return max(verdicts, key=get_args(FitVerdict).index, default="unknown")


def peaks_of(record: Record) -> list[tuple[str, str, PeakFigures]]:
    """List each activation's (layer name, role, peak), the largest ratio to the median first."""
    peaks = [
        (layer["name"], role, peak)
        for layer in record["layers"]
        for role, tensor in tensors_of(layer).items()
        if (peak := tensor["peak"]) and kind_of(role) == "activations"
    ]
    return sorted(peaks, key=lambda each: -(each[2]["ratio"] or 0))


def at_threshold(tensor: TailFigures, threshold: float) -> ThresholdEffect:
    """Look up the effect of one of the thresholds that were measured."""
    return {row["threshold"]: row for row in tensor["thresholds"]}[threshold]
