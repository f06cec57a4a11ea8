"""Turn a study's tables into its list of trials, refusing whatever is wrong with them."""

import itertools
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trimnorm.common.names import nearest, slug
from trimnorm.errors import UserError
from trimnorm.study import schema
from trimnorm.study.schema import Json, OwnMetric, StudyFile, TrialConfig, flattened, write_value
from trimnorm.study.spec.axes import Axis, Setting, read_arm, read_axis
from trimnorm.study.spec.conflicts import check_conflicts
from trimnorm.study.spec.source import MAX_TRIALS, Source
from trimnorm.study.spec.validation import check_distinct, check_file
from trimnorm.study.store.history import NOT_METRICS
from trimnorm.study.store.records import Trial
from trimnorm.tasks import BUILT_IN_METRICS

_LONGEST_METRIC_NAME = 64
# Overrides that leave a study comparable with its paper.
_HARMLESS_OVERRIDES = "seeds", "data.path", "data.workers", "metrics", "judge_by"


@dataclass(frozen=True)
class Study:
    """A checked study. `identity.assign_folders` gives its trials their folders."""

    name: str
    description: str
    paper: Json | None
    base: Path
    trials: list[Trial]
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    judge_by: str | None = None

    @property
    def default_folder(self) -> Path:
        """Where it is swept unless the user says otherwise."""
        return Path("runs", slug(self.name))


def plan_study(source: Source) -> Study:
    """Check a study and list its trials. This reads no data and runs none of the user's code."""
    file = check_file(source.tables)
    if not file.arms:
        raise UserError('the study has no arms; add one, such as [arms.control] norm = "stock"')
    shared = [
        read_axis(table, key, written, f"{table}.{key}")
        for table in schema.SHARED
        for key, written in getattr(file, table).items()
    ]
    arms = {name: read_arm(name, table, shared) for name, table in file.arms.items()}
    variants = sum(math.prod(map(len, axes)) for axes in arms.values())
    count = math.prod(map(len, shared)) * variants * len(file.seeds)
    if count > MAX_TRIALS:
        raise UserError(
            f"this study has {count:,} trials, and the limit is {MAX_TRIALS:,}; "
            "shorten its lists or its seeds, or split it"
        )
    check_distinct(file.seeds, "seeds")
    in_arms = [axis for axes in arms.values() for axis in axes]
    written = {axis[0].key for axis in (*shared, *in_arms)}
    if "decay_at" in written and "schedule" not in written:
        raise UserError('decay_at would be ignored by the default schedule; add schedule = "step"')
    _check_metrics(file, [*in_arms, *(axis for axis in shared if axis[0].varied)])

    trials = [
        trial
        for condition in itertools.product(*shared)
        for arm, axes in arms.items()
        for own in itertools.product(*axes)
        for trial in _trials(file, arm, own, condition, source.base)
    ]
    check_conflicts(trials)

    paper = asdict(file.paper) if file.paper else None
    changed = [key for key in source.overridden if not key.startswith(_HARMLESS_OVERRIDES)]
    if paper and changed:
        warning = f"This run changed {', '.join(changed)}, so its figures may not be comparable."
        paper["note"] = f"{warning} {paper['note']}".strip()
    name = file.name or source.name
    return Study(name, file.description, paper, source.base, trials, file.metrics, file.judge_by)


def _check_metrics(file: StudyFile, shown: list[Axis]) -> None:
    """Refuse a metric's name that the results, with a column for each of `shown`, cannot take."""
    taken = {*BUILT_IN_METRICS, *NOT_METRICS, *schema.RESULT_COLUMNS}
    taken.update(axis[0].name for axis in shown)
    for name in file.metrics:
        if not (name.strip() and name.isprintable() and len(name) <= _LONGEST_METRIC_NAME):
            raise UserError(
                f"a metric's name must be 1 to {_LONGEST_METRIC_NAME} printable characters, "
                f"got {name!r:.80}"
            )
        if name in taken:
            raise UserError(
                f"metrics.{name}: the results already have a column named {name}; "
                f"choose another name, such as [metrics.my_{name}]"
            )
    known = [*file.metrics, *BUILT_IN_METRICS]
    if file.judge_by is not None and file.judge_by not in known:
        raise UserError(
            f"judge_by is {file.judge_by!r}, which is neither built in nor one of "
            f"[metrics.NAME]{nearest(file.judge_by, known)}"
        )


def _trials(
    file: StudyFile, arm: str, own: tuple[Setting, ...], shared: tuple[Setting, ...], base: Path
) -> list[Trial]:
    """Return a trial for each seed, of one arm at one value of every list."""
    values: dict[str, Json] = {table: {} for table in schema.TABLES}
    for setting in *shared, *own:
        keys, key = values[setting.table], setting.key
        keys[key] = keys.get(key, {}) | setting.value if key == "args" else setting.value
    varied = {s.name: s.written for s in own if s.varied}
    condition = {s.name: s.written for s in shared if s.varied}
    words = [f"{key}={write_value(value)}" for key, value in flattened(varied).items()]
    config = TrialConfig(**{name: table(**values[name]) for name, table in schema.TABLES.items()})
    return [
        Trial(
            folder="",
            arm=arm,
            label=" ".join([arm, *words]),
            varied=varied,
            condition=condition,
            settings=condition | {s.name: s.written for s in own},
            seed=seed,
            config=config,
            base=str(base),
            metric_functions={name: metric.function for name, metric in file.metrics.items()},
            judge_by=file.judge_by,
        )
        for seed in file.seeds
    ]
