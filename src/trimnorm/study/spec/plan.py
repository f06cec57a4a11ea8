"""A study's tables to its list of trials. Whatever is wrong with them is refused here."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimnorm.common.names import nearest
from trimnorm.errors import UserError
from trimnorm.study import schema
from trimnorm.study.arms.norms import NORMS
from trimnorm.study.schema import Header, NormConfig, TrainConfig, TrialConfig, write_value
from trimnorm.study.spec import validation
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


@dataclass(frozen=True)
class _Setting:
    """One value of one key."""

    table: str
    key: str
    name: str  # the key as reports show it
    written: Any
    value: Any
    varied: bool


# The values that one key takes: a single one, unless the file gives a list.
_Axis = list[_Setting]


def plan_study(source: Source) -> Study:
    header = _read_header(source.tables)
    shared = [
        _read_axis(table, key, written, f"{table}.{key}")
        for table in schema.SHARED
        for key, written in getattr(header, table).items()
    ]
    arms = {name: _read_arm(name, table) for name, table in header.arms.items()}
    written = {key for table in (header.train, *header.arms.values()) for key in table}
    if "decay_at" in written and "schedule" not in written:
        raise UserError('decay_at would be ignored by the default schedule; add schedule = "step"')
    count = _count(shared) * sum(map(_count, arms.values())) * len(header.seeds)
    if count > MAX_TRIALS:
        raise UserError(
            f"this study has {count:,} trials, and the limit is {MAX_TRIALS:,}; "
            "shorten its lists or its seeds, or split it"
        )
    trials = [
        trial
        for condition in itertools.product(*shared)
        for arm, axes in arms.items()
        for own in itertools.product(*axes)
        for trial in _trials(arm, own, condition, header.seeds, source.base)
    ]
    validation.check_controls(trials)
    validation.check_corruption(trials)
    paper = header.paper and _read_paper(header.paper, source.overridden)
    return Study(header.name or source.name, header.description, paper or None, source.base, trials)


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


def _read_arm(name: str, table: Json) -> list[_Axis]:
    where = f"arms.{name}"
    axes = {}
    for key, written in table.items():
        check_key(key, [*keys_of(NormConfig), *keys_of(TrainConfig)], f"{where}.{key}")
        home = "norm" if key in keys_of(NormConfig) else "train"
        axes[key] = _read_axis(home, key, written, f"{where}.{key}")
    if "norm" not in axes:
        raise UserError(f"{where} has no norm; set it to one of {', '.join(NORMS)}")
    for norm in (setting.value for setting in axes["norm"]):
        if norm not in NORMS:
            raise UserError(
                f"{where}.norm is {norm!r}, an unknown norm{nearest(norm, list(NORMS))}"
            )
        for key in table:
            readers = [other for other in NORMS if NORMS[other].reads(key)]
            if readers and norm not in readers:
                choices = " or ".join(f'"{reader}"' for reader in readers)
                raise UserError(
                    f'{where}.{key} would be ignored by norm = "{norm}"; '
                    f"remove it, or use {choices}"
                )
    return list(axes.values())


def _read_axis(table: str, key: str, written: Any, where: str) -> _Axis:
    record = schema.TABLES[table]
    check_key(key, list(keys_of(record)), where)
    varied = validation.is_varied(record, key, written)
    items = written if varied else [written]
    if not items:
        raise UserError(f"{where} is an empty list; give at least one value")
    if key == "corrupt_kind":  # without its quotes, as after a shell, TOML reads nan as a number
        items = [str(item) if isinstance(item, float) else item for item in items]
    values = [check_value(record, key, item, where) for item in items]
    validation.check_distinct(values, where)
    ambiguous = sum(key in keys_of(schema.TABLES[other]) for other in schema.SHARED) > 1
    name = f"{table}.{key}" if ambiguous else key
    return [
        _Setting(table, key, name, item, value, varied)
        for item, value in zip(items, values, strict=True)
    ]


def _count(axes: list[_Axis]) -> int:
    return math.prod(map(len, axes))


def _trials(
    arm: str, own: tuple[_Setting, ...], shared: tuple[_Setting, ...], seeds: list[int], base: Path
) -> Iterator[Trial]:
    tables = {
        table: record(**{s.key: s.value for s in (*shared, *own) if s.table == table})
        for table, record in schema.TABLES.items()
    }
    varied = {s.name: s.written for s in own if s.varied}
    condition = {s.name: s.written for s in shared if s.varied}
    settings = condition | {s.name: s.written for s in own}
    label = " ".join([arm, *(f"{key}={write_value(value)}" for key, value in varied.items())])
    for seed in seeds:
        yield Trial(
            "", arm, label, varied, condition, settings, seed, TrialConfig(**tables), str(base)
        )


def _read_paper(table: Json, overridden: tuple[str, ...]) -> Json:
    paper = validation.check_paper(table)
    changed = [key for key in overridden if key not in {"seeds", "data.path", "data.workers"}]
    if changed:
        warning = f"This run changed {', '.join(changed)}, so its figures may not be comparable."
        paper["note"] = f"{warning} {paper['note']}".strip()
    return paper
