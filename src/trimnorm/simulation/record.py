"""What `sensitivity` finds, as JSON's types. None stands for a figure that is not finite."""

from typing import Literal, TypedDict

FORMAT_VERSION = 1


class Layer(TypedDict):
    """With this layer alone rounded."""

    name: str
    type: str
    score: float | None
    harm: float | None  # how much worse than the wide model's score


class Point(TypedDict):
    """With the worst `wide` layers kept wide, and all others rounded."""

    wide: int
    score: float | None
    harm: float | None


class Record(TypedDict):
    format_version: int
    model: str
    activations: str | None
    weights: str | None
    scale: str | None  # None if blocks take its place, or the formats are too wide to need one
    block_size: int | None
    measure: Literal["output", "score"]
    higher_is_better: bool
    wide_score: float
    tolerance: float
    layers: list[Layer]  # worst first
    recovery: list[Point]
    needed: int  # the fewest wide layers found to bring the harm within the tolerance
    skip: list[str]  # those, after any that the user skipped
    unrounded: list[str]
