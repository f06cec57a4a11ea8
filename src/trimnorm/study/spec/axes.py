"""The values that each key of a study takes: a single one, unless the file gives a list."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trimnorm.common.names import nearest, suggestion
from trimnorm.common.user_code import is_reference
from trimnorm.errors import UserError
from trimnorm.study import schema
from trimnorm.study.arms.norms import NORMS, OWN_NORM, norm_of
from trimnorm.study.schema import RESULT_COLUMNS, NormConfig, TrainConfig
from trimnorm.study.spec import validation
from trimnorm.study.spec.validation import check_key, check_value, keys_of
from trimnorm.study.store.records import Json
from trimnorm.tasks import BUILT_IN_METRICS

# The keys of [data] that leave the validation samples alone.
TRAINING_DATA_KEYS = ("train_limit", "augment", "corrupt_fraction", "corrupt_kind", "corrupt_scale")
# Each key that an arm may set by its bare name, with its table.
_ARM_KEYS = {
    **dict.fromkeys(keys_of(NormConfig), "norm"),
    **dict.fromkeys(keys_of(TrainConfig), "train"),
    **dict.fromkeys(TRAINING_DATA_KEYS, "data"),
}
_TAKEN_NAMES = {*RESULT_COLUMNS, *BUILT_IN_METRICS}.union(*map(keys_of, schema.TABLES.values()))


@dataclass(frozen=True)
class Setting:
    """One value of one key. That of `args` is a table, and adds to the arguments so far."""

    table: str
    key: str
    name: str  # the key as reports show it
    written: Any
    value: Any
    varied: bool


Axis = list[Setting]


def read_axis(table: str, key: str, written: Any, where: str) -> Axis:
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
    name = f"{table}.{key}" if ambiguous and table != "norm" else key
    return [
        Setting(table, key, name, item, value, varied)
        for item, value in zip(items, values, strict=True)
    ]


def read_arm(name: str, written: Json, shared: list[Axis]) -> list[Axis]:
    axes: dict[tuple[str, str], list[Axis]] = {}
    for table, key, value, where in _arm_keys(written, f"arms.{name}"):
        if (table, key) in axes:
            raise UserError(f"arms.{name} sets {key} twice; keep one")
        if key == "args" and isinstance(value, dict):
            axes[table, key] = list(_read_arguments(table, value, where, shared))
        else:
            axes[table, key] = [read_axis(table, key, value, where)]
    if ("norm", "norm") not in axes:
        raise UserError(
            f"arms.{name} has no norm; set it to one of {', '.join(NORMS)}, or to {OWN_NORM}"
        )
    for setting in axes["norm", "norm"][0]:
        _check_norm(setting.value, [key for table, key in axes if table != "model"], f"arms.{name}")
    return [axis for group in axes.values() for axis in group]


def _arm_keys(written: Json, arm: str) -> Iterator[tuple[str, str, Any, str]]:
    """Table, key, value and place. A key may be written with its table, as in model.args."""
    for dotted, value in _with_dots(written):
        where = f"{arm}.{dotted}"
        table, _, key = dotted.rpartition(".")
        if dotted == "model.args":
            yield table, key, value, where
        elif key in _ARM_KEYS and table in ("", _ARM_KEYS[key]):
            yield _ARM_KEYS[key], key, value, where
        elif table in ("", "data") and key in keys_of(schema.TABLES["data"]):
            raise UserError(
                f"{where} cannot differ between arms, which must all be validated on the same "
                f"samples; {key} belongs in [data]. An arm may set {', '.join(TRAINING_DATA_KEYS)}"
            )
        elif table == "model" or dotted == "model":
            raise UserError(
                f"{where} cannot differ between arms; of [model], an arm may set only model.args. "
                "A list in [model] repeats every arm at each value"
            )
        elif not table and is_reference(str(written.get("norm"))):
            raise UserError(
                f"unknown key {where}{suggestion(key, _ARM_KEYS) or '.'} "
                f"To pass it to your function, write args.{key}"
            )
        else:
            check_key(dotted, [*_ARM_KEYS, "model.args"], where)


def _with_dots(written: Json) -> Iterator[tuple[str, Any]]:
    for key, value in written.items():
        if key in schema.SHARED and isinstance(value, dict):
            yield from ((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            yield key, value


def _read_arguments(table: str, written: Json, where: str, shared: list[Axis]) -> Iterator[Axis]:
    """One axis for each argument. One that is a list in the study's own table takes a list."""
    given = [s.value for axis in shared for s in axis if (s.table, s.key) == (table, "args")]
    for argument, value in check_value(schema.TABLES[table], "args", written, where).items():
        depth = max((_depth(arguments.get(argument)) for arguments in given), default=0)
        varied = _depth(value) > depth
        items = value if varied else [value]
        if not items:
            raise UserError(f"{where}.{argument} is an empty list; to pass one, write [[]]")
        validation.check_distinct(items, f"{where}.{argument}")
        if table == "model":
            name = f"model.args.{argument}"
        else:
            name = f"args.{argument}" if argument in _TAKEN_NAMES else argument
        yield [Setting(table, "args", name, item, {argument: item}, varied) for item in items]


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _check_norm(norm: str, keys: list[str], arm: str) -> None:
    if norm not in NORMS and not is_reference(norm):
        hint = nearest(norm, [*NORMS, OWN_NORM])
        raise UserError(f"{arm}.norm is {norm!r}, an unknown norm{hint}")
    for key in keys:
        readers = [other for other in (*NORMS, OWN_NORM) if norm_of(other).reads(key)]
        if readers and not norm_of(norm).reads(key):
            choices = " or ".join(f'"{reader}"' for reader in readers)
            remedy = f"write args.{key} to pass it on" if is_reference(norm) else f"use {choices}"
            raise UserError(
                f'{arm}.{key} would be ignored by norm = "{norm}"; remove it, or {remedy}'
            )
