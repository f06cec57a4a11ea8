"""A study's tables to its list of trials. Whatever is wrong with them is refused here."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimnorm.errors import UserError
from trimnorm.study import schema
from trimnorm.study.schema import Header, OwnMetric, TrialConfig, flattened, write_value
from trimnorm.study.spec import validation
from trimnorm.study.spec.axes import Axis, Setting, read_arm, read_axis
from trimnorm.study.spec.metrics import read_metrics
from trimnorm.study.spec.source import Source
from trimnorm.study.spec.validation import check_key, check_value, keys_of
from trimnorm.study.store.records import Json, Trial, check_version

MAX_TRIALS = 100_000


@dataclass(frozen=True)
class Study:
    name: str
    description: str
    paper: Json | None
    base: Path
    trials: list[Trial]  # without folders until `identity.assign_folders` has seen the data
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    judge_by: str | None = None


def plan_study(source: Source) -> Study:
    header = _read_header(source.tables)
    shared = [
        read_axis(table, key, written, f"{table}.{key}")
        for table in schema.SHARED
        for key, written in getattr(header, table).items()
    ]
    arms = {name: read_arm(name, table, shared) for name, table in header.arms.items()}
    written = {axis[0].key for axes in (shared, *arms.values()) for axis in axes}
    if "decay_at" in written and "schedule" not in written:
        raise UserError('decay_at would be ignored by the default schedule; add schedule = "step"')
    count = _count(shared) * sum(map(_count, arms.values())) * len(header.seeds)
    if count > MAX_TRIALS:
        raise UserError(
            f"this study has {count:,} trials, and the limit is {MAX_TRIALS:,}; "
            "shorten its lists or its seeds, or split it"
        )
    in_arms = [axis[0] for axes in arms.values() for axis in axes]
    shown = {s.name for s in (*in_arms, *(axis[0] for axis in shared if axis[0].varied))}
    metrics = read_metrics(header, shown)
    functions = {name: metric.function for name, metric in metrics.items()}
    trials = [
        replace(trial, metric_functions=functions, judge_by=header.judge_by)
        for condition in itertools.product(*shared)
        for arm, axes in arms.items()
        for own in itertools.product(*axes)
        for trial in _trials(arm, own, condition, header.seeds, source.base)
    ]
    validation.check_labels(trials)
    validation.check_controls(trials)
    validation.check_corruption(trials)
    paper = (header.paper and _read_paper(header.paper, source.overridden)) or None
    name = header.name or source.name
    return Study(name, header.description, paper, source.base, trials, metrics, header.judge_by)


def _read_header(tables: Json) -> Header:
    # A newer file may have keys that this release would take for typos, so its version goes first.
    version = check_value(
        Header, "format_version", tables.get("format_version", 1), "format_version"
    )
    check_version(version, "the study file")
    for key in tables:
        check_key(key, list(keys_of(Header)), key)
    header = Header(**{key: check_value(Header, key, value, key) for key, value in tables.items()})
    validation.check_distinct(header.seeds, "seeds")
    if not header.arms:
        raise UserError('the study has no arms; add one, such as [arms.control] norm = "stock"')
    return header


def _count(axes: list[Axis]) -> int:
    return math.prod(map(len, axes))


def _trials(
    arm: str, own: tuple[Setting, ...], shared: tuple[Setting, ...], seeds: list[int], base: Path
) -> Iterator[Trial]:
    values: dict[str, Json] = {table: {} for table in schema.TABLES}
    for setting in *shared, *own:
        keys, key = values[setting.table], setting.key
        keys[key] = keys.get(key, {}) | setting.value if key == "args" else setting.value
    tables = {table: record(**values[table]) for table, record in schema.TABLES.items()}
    varied = {s.name: s.written for s in own if s.varied}
    condition = {s.name: s.written for s in shared if s.varied}
    settings = condition | {s.name: s.written for s in own}
    words = (f"{key}={write_value(value)}" for key, value in flattened(varied).items())
    label = " ".join([arm, *words])
    for seed in seeds:
        yield Trial(
            "", arm, label, varied, condition, settings, seed, TrialConfig(**tables), str(base)
        )


def _read_paper(table: Json, overridden: tuple[str, ...]) -> Json:
    paper = validation.check_paper(table)
    harmless = "seeds", "data.path", "data.workers", "metrics", "judge_by"
    changed = [key for key in overridden if not key.startswith(harmless)]
    if changed:
        warning = f"This run changed {', '.join(changed)}, so its figures may not be comparable."
        paper["note"] = f"{warning} {paper['note']}".strip()
    return paper
