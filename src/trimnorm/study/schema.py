"""The keys of a study file, with their types, ranges and defaults.

A default must never change: a trial's identity leaves out every key that is at its default, which
is what lets a later release add keys and still recognise old results.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_type_hints

# Not pydantic's own constraints: reading a study's folder should not have to load it.
from annotated_types import Interval, MinLen

from trimnorm.datasets import DataConfig
from trimnorm.models import ModelConfig

_LARGEST = 3.4e38  # that float32 holds
UNROUNDED = "none"
# What stands beside the settings and the metrics in a table of results.
RESULT_COLUMNS = ("arm", "seed", "status", "backend", "weights_sha256", "folder", "error")

Count = Annotated[int, Interval(ge=0, le=10**9)]
PositiveCount = Annotated[int, Interval(gt=0, le=10**9)]
NonNegative = Annotated[float, Interval(ge=0, le=_LARGEST)]
Seed = Annotated[int, Interval(ge=0, lt=2**32)]
Diagnostic = Literal["gamma", "activations", "gradients", "smoothness"]


@dataclass(frozen=True)
class Header:
    """The keys outside any table, and the tables themselves."""

    name: Annotated[str, MinLen(1)] | None = None
    description: str = ""
    format_version: PositiveCount = 1
    seeds: Annotated[list[Seed], MinLen(1)] = field(default_factory=lambda: [0])
    data: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)
    paper: dict[str, Any] | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    judge_by: str | None = None


@dataclass(frozen=True)
class OwnMetric:
    """A [metrics.NAME] table."""

    function: str
    higher_is_better: bool


@dataclass(frozen=True)
class TrainConfig:
    epochs: PositiveCount | None = None
    steps: PositiveCount | None = None
    batch_size: PositiveCount = 64
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: NonNegative = 0.05
    momentum: Annotated[float, Interval(ge=0, lt=1)] = 0.9
    weight_decay: NonNegative = 0.0
    schedule: Literal["cosine", "constant", "linear", "step"] = "cosine"
    warmup_steps: Count = 0
    decay_at: list[Annotated[float, Interval(gt=0, lt=1)]] = field(
        default_factory=lambda: [0.5, 0.75]
    )
    clip_norm: NonNegative = 0.0
    guard: bool = False
    drop_corrupted: bool = False
    clip_inputs: bool = False
    update_bn: bool = False
    precision: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    activation_format: str = UNROUNDED
    round_before_affine: bool = False
    round_gradients: bool = False
    tf32: bool = False
    channels_last: bool = False
    compile: bool = False
    sync_norm: bool = False
    eval_every: Count = 1
    eval_at: list[PositiveCount] = field(default_factory=list)
    calibration_batches: PositiveCount = 16
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def rounds(self) -> bool:
        return self.activation_format != UNROUNDED

    def total_steps(self, steps_per_epoch: int) -> int:
        """Training ends at whichever limit comes first; with none, after one epoch."""
        limits = (self.steps, self.epochs and self.epochs * steps_per_epoch)
        return min((limit for limit in limits if limit), default=steps_per_epoch)


@dataclass(frozen=True)
class NormConfig:
    """An arm's own keys. `norms.NORMS` says which of them each norm reads."""

    norm: str
    threshold: Annotated[float, Interval(gt=1)] = 4.0
    target_mean: Annotated[float, Interval(ge=-_LARGEST, le=_LARGEST)] = 0.0
    # The layer stores a variance divided by its square.
    target_std: Annotated[float, Interval(ge=1e-18, le=_LARGEST)] = 1.0
    variance_floor: Annotated[float, Interval(ge=0, le=1)] = 0.0
    groups: PositiveCount = 32
    compensate: bool = False
    args: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TrialConfig:
    """All that a trial is run with, table by table, with every default filled in."""

    data: DataConfig
    model: ModelConfig
    train: TrainConfig
    norm: NormConfig


TABLES: dict[str, type] = get_type_hints(TrialConfig)
SHARED = ("data", "model", "train")  # the tables of a study file that hold for every arm


@dataclass(frozen=True)
class PaperEntry:
    """Names the trials of that arm whose settings include these."""

    arm: str
    settings: dict[str, bool | int | float | str] = field(default_factory=dict)


@dataclass(frozen=True)
class PaperFigure(PaperEntry):
    metrics: dict[str, float] = field(default_factory=dict)
    step: PositiveCount | None = None


@dataclass(frozen=True)
class PaperRanking:
    metric: str
    order: list[PaperEntry]


@dataclass(frozen=True)
class Paper:
    """Published results, which the report sets beside the study's own."""

    source: str
    note: str = ""
    figures: list[PaperFigure] = field(default_factory=list)
    rankings: list[PaperRanking] = field(default_factory=list)


def write_value(value: Any) -> str:
    """A setting, as a study file spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Each key of a table among them stands on its own, as args.eps."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_table = isinstance(value, dict)
        flat |= (
            {f"{key}.{name}": item for name, item in value.items()} if is_table else {key: value}
        )
    return flat


def write_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={write_value(value)}" for key, value in settings.items())
