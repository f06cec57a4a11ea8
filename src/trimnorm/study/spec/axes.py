"""Read the values that each key of a study takes: a single one, unless the file gives a list."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, get_origin

from trimnorm.common.names import nearest, suggestion
from trimnorm.common.user_code import is_reference
from trimnorm.errors import UserError
from trimnorm.study.arms.norms import NORMS, OWN_NORM, norm_of
from trimnorm.study.schema import RESULT_COLUMNS, SHARED, TABLES, Json
from trimnorm.study.spec.validation import check_distinct, check_value, keys_of, refuse_key
from trimnorm.tasks import BUILT_IN_METRICS

# The keys of [data] that leave the validation samples alone.
TRAINING_DATA_KEYS = ("train_limit", "augment", "corrupt_fraction", "corrupt_kind", "corrupt_scale")
# Each key that an arm may set by its bare name, with its table.
_ARM_KEYS = {
    **dict.fromkeys(keys_of(TABLES["norm"]), "norm"),
    **dict.fromkeys(keys_of(TABLES["train"]), "train"),
    **dict.fromkeys(TRAINING_DATA_KEYS, "data"),
}
_TAKEN_NAMES = {*RESULT_COLUMNS, *BUILT_IN_METRICS}.union(*map(keys_of, TABLES.values()))


@dataclass(frozen=True)
class Setting:
    """One value of one key. That of `args` is a table, and adds to the arguments so far."""

    table: str
    key: str
    name: str  # the key as reports show it
    written: object
    value: Any  # as the key's type
    varied: bool


Axis = list[Setting]  # all the values of one key


def read_axis(table: str, key: str, written: object, where: str) -> Axis:
    """Check a key's value. A list varies it; if the key takes a list, a list of lists does."""
    keys = keys_of(TABLES[table])
    if key not in keys:
        refuse_key(key, keys, where)
    items, varied = [written], False
    if isinstance(written, list) and (get_origin(keys[key]) is not list or _depth(written) > 1):
        items, varied = written, True
    if not items:
        raise UserError(f"{where} is an empty list; give at least one value")
    if key == "corrupt_kind":  # without its quotes, as after a shell, TOML reads nan as a number
        items = [str(item) if isinstance(item, float) else item for item in items]
    values = [check_value(TABLES[table], key, item, where) for item in items]
    check_distinct(values, where)
    ambiguous = sum(key in keys_of(TABLES[other]) for other in SHARED) > 1
    name = f"{table}.{key}" if ambiguous and table != "norm" else key
    return [
        Setting(table, key, name, item, value, varied)
        for item, value in zip(items, values, strict=True)
    ]


def read_arm(name: str, written: Json, shared: list[Axis]) -> list[Axis]:
    """Check an arm's table. A key may be written with its own table, as in `data.augment`."""
    arm = f"arms.{name}"
    entries: list[tuple[str, object]] = []
    for key, value in written.items():
        if key in SHARED and isinstance(value, dict):
            entries += ((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            entries.append((key, value))

    axes: dict[tuple[str, str], list[Axis]] = {}
    for dotted, value in entries:
        where = f"{arm}.{dotted}"
        table, _, key = dotted.rpartition(".")
        if dotted != "model.args":
            if key not in _ARM_KEYS or table not in ("", _ARM_KEYS[key]):
                _refuse_in_arm(dotted, where, own_norm=is_reference(str(written.get("norm"))))
            table = _ARM_KEYS[key]
        if (table, key) in axes:
            raise UserError(f"{arm} sets {key} twice; keep one")
        if key == "args" and isinstance(value, dict):
            axes[table, key] = list(_read_arguments(table, value, where, shared))
        else:
            axes[table, key] = [read_axis(table, key, value, where)]

    if ("norm", "norm") not in axes:
        raise UserError(f"{arm} has no norm; set it to one of {', '.join(NORMS)}, or to {OWN_NORM}")
    for norm in (setting.value for setting in axes["norm", "norm"][0]):
        if norm not in NORMS and not is_reference(norm):
            hint = nearest(norm, [*NORMS, OWN_NORM])
            raise UserError(f"{arm}.norm is {norm!r}, an unknown norm{hint}")
        for key in (key for table, key in axes if table != "model"):
            readers = [f'"{other}"' for other in (*NORMS, OWN_NORM) if norm_of(other).reads(key)]
            if readers and not norm_of(norm).reads(key):
                remedy = f"use {' or '.join(readers)}"
                if is_reference(norm):
                    remedy = f"write args.{key} to pass it on"
                raise UserError(
                    f'{arm}.{key} would be ignored by norm = "{norm}"; remove it, or {remedy}'
                )
    return [axis for group in axes.values() for axis in group]


def _refuse_in_arm(dotted: str, where: str, own_norm: bool) -> NoReturn:
    table, _, key = dotted.rpartition(".")
    if table in ("", "data") and key in keys_of(TABLES["data"]):
        raise UserError(
            f"{where} cannot differ between arms, which must all be validated on the same "
            f"samples; {key} belongs in [data]. An arm may set {', '.join(TRAINING_DATA_KEYS)}"
        )
    if "model" in (table, dotted):
        raise UserError(
            f"{where} cannot differ between arms; of [model], an arm may set only model.args. "
            "A list in [model] repeats every arm at each value"
        )
    if own_norm and not table:
        raise UserError(
            f"unknown key {where}{suggestion(key, _ARM_KEYS) or '.'} "
            f"To pass it to your function, write args.{key}"
        )
    refuse_key(dotted, [*_ARM_KEYS, "model.args"], where)


def _read_arguments(table: str, written: Json, where: str, shared: list[Axis]) -> Iterator[Axis]:
    """Yield an axis for each argument. One that is a list in the study's own table takes a list."""
    given = [s.value for axis in shared for s in axis if (s.table, s.key) == (table, "args")]
    for argument, value in check_value(TABLES[table], "args", written, where).items():
        depth = max((_depth(arguments.get(argument)) for arguments in given), default=0)
        varied = _depth(value) > depth
        items = value if varied else [value]
        if not items:
            raise UserError(f"{where}.{argument} is an empty list; to pass one, write [[]]")
        check_distinct(items, f"{where}.{argument}")
        if table == "model":
            name = f"model.args.{argument}"
        else:
            name = f"args.{argument}" if argument in _TAKEN_NAMES else argument
        yield [Setting(table, "args", name, item, {argument: item}, varied) for item in items]


def _depth(value: object) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
