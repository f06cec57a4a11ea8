"""What `sensitivity` finds, in JSON's types. None stands for a figure that is not finite.

In the keys, "wide" means in full precision.
"""

from typing import Literal

from typing_extensions import TypedDict

FORMAT_VERSION = 2


class Figures(TypedDict):
    """The outcome of one evaluation."""

    score: float | None
    harm: float | None  # how much worse than the unrounded model's score


class LayerHarm(Figures):
    """The outcome with one layer alone rounded."""

    name: str
    type: str
    group: int  # how many layers were rounded together; above 1, the harm is an equal share
    cause: Literal["inputs", "weights", "both"] | None  # whose rounding changes its output most
    smoothable: bool  # whether a trial of `smooth` evened out its inputs


class Point(Figures):
    """The outcome with the worst `wide` layers in full precision, and all others rounded."""

    wide: int


class WeightSample(TypedDict):
    """A few values of one row of a weight, which is taken as (out, length)."""

    row: int
    length: int
    columns: list[int]
    values: list[float]


class StaticProduct(TypedDict):
    """What an exporter needs of one product: how to find it, and its input's calibrated range."""

    layer: str
    sample: WeightSample
    range: list[float] | None  # None if calibration saw only zeros
    peak: float  # the largest |input|, which the range may clip


class Record(TypedDict):
    """All of it."""

    format_version: int
    model: str
    like: str | None
    activations: str | None
    weights: str | None
    scale: str | None  # "best" or "max"; None with a recipe, with blocks, or with 16 bits
    block_size: int | None
    measure: Literal["output", "score"]
    higher_is_better: bool
    wide_score: float
    tolerance: float
    layers: list[LayerHarm]  # worst first
    recovery: list[Point]
    needed: int  # the fewest layers in full precision that were found to meet the tolerance
    skip: list[str]  # those, after any that the user skipped or the runtime refuses
    unrounded: list[str]
    smoothed: Figures | None  # all rounded after `smooth`, if that was tried and changed anything
    products: list[StaticProduct]  # in the order of their calls; only for static int8
