"""The keys of a study file, with their types, ranges and defaults.

The docstrings of these classes are the reference for study files. A key that is added later must
have a default under which trials run as they did without it, since stored trials take that default.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_type_hints

from annotated_types import Interval, MinLen
from pydantic import ConfigDict, Strict, StrictBool, with_config

from trimnorm.datasets import DataConfig
from trimnorm.models import ModelConfig

Json = dict[str, Any]  # a table of a study file, or an object in a stored record

_FLOAT32_MAX = 3.4e38
_NO_OTHER_KEYS = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))

UNROUNDED = "none"
# The columns of a table of results that are neither settings nor metrics.
RESULT_COLUMNS = (
    "arm",
    "seed",
    "status",
    "backend",
    "peak_memory",
    "weights_sha256",
    "folder",
    "error",
)

Count = Annotated[int, Strict(), Interval(ge=0, le=10**9)]
PositiveCount = Annotated[int, Strict(), Interval(gt=0, le=10**9)]
NonNegative = Annotated[float, Interval(ge=0, le=_FLOAT32_MAX)]
Seed = Annotated[int, Strict(), Interval(ge=0, lt=2**32)]
Diagnostic = Literal["gamma", "activations", "gradients", "smoothness"]


@_NO_OTHER_KEYS
@dataclass(frozen=True)
class OwnMetric:
    """A `[metrics.NAME]` table: a metric of your own.

    Its name is any text of up to 64 characters that is not already a column of the results.

    Attributes:
        function: A `module:function` that takes `(outputs, targets)` for the whole validation set,
            in order and on the CPU, and returns one number. NaN counts as no value. For a detector
            it gets the detections and the annotations, both in COCO's format.
        higher_is_better: Its direction, for the verdict. Changing it trains nothing again.
    """

    function: str
    higher_is_better: StrictBool


@_NO_OTHER_KEYS
@dataclass(frozen=True)
class PaperEntry:
    """One arm of the study, as a paper's result refers to it.

    Attributes:
        arm: The name of the arm's table.
        settings: Values that pick one of the arms of its lists, such as `{ target_std = 4 }`.
    """

    arm: str
    settings: dict[str, bool | int | float | str] = field(default_factory=dict)


@dataclass(frozen=True)
class PaperFigure(PaperEntry):
    """A `[[paper.figures]]` table: what the paper reports for one `arm` and its `settings`.

    Attributes:
        metrics: The published values, such as `{ top1 = 69.8 }`.
        step: The evaluation that they belong to; by default the last.
    """

    metrics: dict[str, float] = field(default_factory=dict)
    step: PositiveCount | None = None


@_NO_OTHER_KEYS
@dataclass(frozen=True)
class PaperRanking:
    """A `[[paper.rankings]]` table: the order in which the paper puts some arms.

    Attributes:
        metric: What they are ranked by.
        order: Tables with `arm` and `settings`, the best first.
    """

    metric: str
    order: list[PaperEntry]


@_NO_OTHER_KEYS
@dataclass(frozen=True)
class Paper:
    """The `[paper]` table: published results, which the report shows beside the study's own.

    Attributes:
        source: The citation.
        note: A remark to show with them.
        figures: Published values.
        rankings: Published orders.
    """

    source: str
    note: str = ""
    figures: list[PaperFigure] = field(default_factory=list)
    rankings: list[PaperRanking] = field(default_factory=list)


@_NO_OTHER_KEYS
@dataclass(frozen=True)
class StudyFile:
    """The top of a study file: UTF-8 TOML of up to 4 MiB, for up to 100,000 trials.

    A list in `[data]`, `[model]` or `[train]` repeats every arm at each of its values. A list in
    an arm makes one arm for each value. To vary a key that takes a list, give a list of lists.

    Attributes:
        name: The study's name, and its folder's under `runs/`. By default the file's name.
        description: A few sentences for the top of the report.
        format_version: The version of these keys.
        seeds: Every arm is trained once with each.
        judge_by: The metric that decides the verdict: one of `[metrics]`, or a built-in one such as
            `top5`, `mae` or `r2`. By default the task's own. Changing it trains nothing again.
        data: What to train on.
        model: What to train.
        train: How to train it.
        arms: One `[arms.NAME]` table for each variant. The others are compared with the first.
        metrics: One `[metrics.NAME]` table for each metric of your own.
        paper: Published results to show beside the study's.
    """

    name: Annotated[str, MinLen(1)] | None = None
    description: str = ""
    format_version: PositiveCount = 1
    seeds: Annotated[list[Seed], Strict(), MinLen(1)] = field(default_factory=lambda: [0])
    judge_by: str | None = None
    data: Json = field(default_factory=dict)
    model: Json = field(default_factory=dict)
    train: Json = field(default_factory=dict)
    arms: dict[str, Json] = field(default_factory=dict)
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    paper: Paper | None = None


@dataclass(frozen=True)
class TrainConfig:
    """The `[train]` table. An arm may set any of these keys for itself.

    Attributes:
        epochs: Training ends after this many, or after `steps` if that comes first. With neither,
            it ends after one epoch.
        steps: The most optimizer steps to take.
        batch_size: Over all processes. An epoch's incomplete last batch is dropped; a smaller
            training set is one batch.
        optimizer: `"sgd"` or `"adamw"`.
        lr: The peak learning rate.
        momentum: SGD's momentum, or AdamW's β₁.
        weight_decay: On every parameter, the norms' γ and β included.
        schedule: `"cosine"` or `"linear"`, which end at 0, `"constant"` or `"step"`. The rate moves
            with every step.
        warmup_steps: The length of a linear rise before the schedule.
        decay_at: The fractions of the run at which `"step"` divides the rate by 10.
        clip_norm: The limit on the gradient's norm; 0 is none.
        compress: 8 or 4 trains within `trimnorm.compress` with that many bits; 0 does not.
        guard: Put a `SampleGuard` on the model's input. It guards in evaluation too, and is part of
            the checkpoint.
        step_guard: Train under a `StepGuard`, and pass each batch's outputs and targets through its
            `sound` where both are tensors. Its state is part of the checkpoint.
        drop_corrupted: Train without the samples that `corrupt_fraction` has spoiled: the best that
            a remedy can hope for. Its epochs are shorter, so set `steps` for an equal length.
        clip_inputs: Clip each channel or column of the corrupted inputs to the range of the sound
            ones. A NaN stays.
        update_bn: Before each evaluation, estimate the batch norms' statistics again with torch's
            `update_bn`, on batches without the corrupted samples.
        calibration_batches: How many batches `update_bn` takes, and how many calibrate the norms of
            pretrained weights before training.
        precision: `"float32"`; `"float64"` for weights, inputs and floating-point targets; or
            `"bfloat16"` or `"float16"` under autocast, with float32 weights.
        activation_format: A format such as `"float8_e4m3fn"` to round each norm's output to, in
            training and evaluation. Overflow saturates, and the gradient passes straight through.
        round_before_affine: Round before the norm's γ and β, not after them.
        round_gradients: Also round the gradient that comes back through that place, unscaled.
        tf32: Let a GPU compute float32 products in TF32.
        channels_last: Use that memory format for the model and its images.
        compile: Train through `torch.compile`.
        sync_norm: Under torchrun, share batch statistics between the processes. Without it, the
            first process's running statistics are evaluated and saved.
        eval_every: Epochs between evaluations; 0 is none. The last step is always evaluated.
        eval_at: Further steps at which to evaluate.
        diagnostics: Measurements to take on a copy of the model, at the start and after each tenth
            of the run. `"gamma"`: each norm's root mean square of γ·σ. `"activations"`: for each
            convolution and linear layer, the root mean square of its input over that of its
            weights. `"gradients"`: the norm of each such layer's gradient. `"smoothness"`: at 0.5,
            1, 2 and 4 times the optimizer's next step, the `loss_range`, the largest
            `gradient_change`, and the largest change per distance, `curvature`. Compare arms by
            the last: a network that barely learns looks smooth by the other two.
    """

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
    compress: Literal[0, 4, 8] = 0
    guard: bool = False
    step_guard: bool = False
    drop_corrupted: bool = False
    clip_inputs: bool = False
    update_bn: bool = False
    calibration_batches: PositiveCount = 16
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
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def rounds(self) -> bool:
        """Whether activations are rounded to a narrow format."""
        return self.activation_format != UNROUNDED

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the length of the training, given that of an epoch."""
        limits = (self.steps, self.epochs and self.epochs * steps_per_epoch)
        return min((limit for limit in limits if limit), default=steps_per_epoch)


@dataclass(frozen=True)
class NormConfig:
    """An `[arms.NAME]` table. A key that the arm's norm would ignore is refused.

    An arm may also set any key of `[train]`; `model.args`, which add to those of `[model]`; and
    the keys of `[data]` that leave the validation samples alone: `train_limit`, `augment`,
    `corrupt_fraction`, `corrupt_kind` and `corrupt_scale`.

    Attributes:
        norm: What each batch norm of the model becomes. `"stock"`: itself. `"filtered"`: trimnorm's
            filtered batch norm. `"scaled"`: that layer with filtering off. `"twin"`: that layer at
            deviation 1, trained as if it were scaled. `"none"`: a learned bias for each channel.
            `"group"`: `nn.GroupNorm`. `"filtered-group"`: trimnorm's filtered group norm.
            `"noisy"`: itself, followed in training by noise. `"module:function"`: the module that
            your function returns when it is called with the batch norm and `args`.
        threshold: For the two filtered norms: values this many deviations from the mean are left
            out of the statistics.
        variance_floor: For the two filtered norms: the least share of the unfiltered variance to
            normalise by. A study's folder keeps the default that it began with.
        target_mean: For `"filtered"`, `"scaled"` and `"twin"`: the mean before γ and β.
        target_std: For the same three: the deviation before γ and β.
        compensate: For `"scaled"`: start and train γ so that it cancels `target_std`.
        groups: For the two group norms: each layer takes the largest count up to this that divides
            its channels and leaves at least two in a group.
        args: Keyword arguments for your function. Each list is swept: to pass a list, wrap it in
            another. To vary several arguments together, give a list of tables.
    """

    norm: str
    threshold: Annotated[float, Interval(gt=1)] = 4.0
    variance_floor: Annotated[float, Interval(ge=0, le=1)] = 0.01
    target_mean: Annotated[float, Interval(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)] = 0.0
    # The layer stores a variance divided by its square.
    target_std: Annotated[float, Interval(ge=1e-18, le=_FLOAT32_MAX)] = 1.0
    compensate: bool = False
    groups: PositiveCount = 32
    args: Json = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TrialConfig:
    """All that a trial is run with, table by table, with every default filled in."""

    data: DataConfig
    model: ModelConfig
    train: TrainConfig
    norm: NormConfig


TABLES: dict[str, type] = get_type_hints(TrialConfig)
SHARED = ("data", "model", "train")  # the tables of a study file that hold for every arm
# The arms' keys whose default has differed between releases. A study's folder stores its own.
DEFAULTS = {"variance_floor": NormConfig.variance_floor}


def write_value(value: object) -> str:
    """Spell a setting as a study file does."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def write_settings(settings: Json) -> str:
    """Spell settings as "lr=0.1, guard=true"."""
    return ", ".join(f"{key}={write_value(value)}" for key, value in settings.items())


def flattened(settings: Json) -> Json:
    """Replace each table among the settings by its own keys, such as `args.eps`."""
    flat: Json = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    return flat
