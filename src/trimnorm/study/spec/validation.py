"""Checks values against the schema, and words what is wrong for the file's author."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from difflib import get_close_matches
from functools import cache
from typing import Any, get_origin, get_type_hints

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError

from trimnorm.common.names import nearest
from trimnorm.datasets import DataConfig
from trimnorm.errors import UserError
from trimnorm.formats import FORMATS, get_format
from trimnorm.models import ModelConfig
from trimnorm.study.spec.schema import UNROUNDED, Header, NormConfig, Paper, TrainConfig
from trimnorm.study.store.records import Json, Trial

TABLES: dict[str, type] = {"data": DataConfig, "model": ModelConfig, "train": TrainConfig}

_HOMES: dict[str, type] = {
    "at the top of the file, above every table": Header,
    **{f"in [{name}]": table for name, table in TABLES.items()},
    "in an arm's table": NormConfig,
}


@cache
def keys_of(table: type) -> dict[str, Any]:
    return get_type_hints(table, include_extras=True)


def check_key(key: str, valid: list[str], where: str) -> None:
    if key in valid:
        return
    homes = [home for home, table in _HOMES.items() if key in keys_of(table)]
    if homes and not get_close_matches(key, valid, cutoff=0.8):
        raise UserError(f"unknown key {where}; {key} belongs {' or '.join(homes)}")
    raise UserError(f"unknown key {where}{nearest(key, valid)}")


def check_value(table: type, key: str, value: Any, where: str) -> Any:
    """The value as the key's type: an integer given for a float becomes a float."""
    try:
        return _adapter(table, key).validate_python(value)
    except ValidationError as error:
        raise UserError(_explain(error, where)) from None


def is_sweep(table: type, key: str, value: Any) -> bool:
    """A list sweeps its key, unless the key takes a list; then a list of lists does."""
    if not isinstance(value, list):
        return False
    takes_list = get_origin(keys_of(table)[key]) is list
    return not takes_list or (bool(value) and isinstance(value[0], list))


def check_distinct(values: list[Any], where: str) -> None:
    seen = set()
    for value in map(repr, values):
        if value in seen:
            raise UserError(f"{where} lists {value} twice; give each value once")
        seen.add(value)


def check_controls(trials: Sequence[Trial]) -> None:
    """Refuse settings that are fine alone, but together defeat their purpose."""
    for trial in trials:
        train, norm = trial.config["train"], trial.config["norm"]
        if train["clip_norm"] and (norm["norm"] == "twin" or norm["compensate"]):
            raise UserError(
                f"arms.{trial.arm} cannot use clip_norm: a twin or compensated arm rescales γ's "
                "gradient, so clipping would make it another training; remove clip_norm"
            )
        rounds = train["round_gradients"] and train["activation_format"] != UNROUNDED
        if rounds and train["precision"] == "float16":
            raise UserError(
                f"arms.{trial.arm} cannot use round_gradients in float16: the loss scale would "
                'saturate the rounded gradients; use precision = "bfloat16" or "float32"'
            )
    for name in {trial.config["train"]["activation_format"] for trial in trials} - {UNROUNDED}:
        try:
            signed = get_format(name).signed
        except UserError as error:
            hint = "".join(f'; did you mean "{x}"?' for x in get_close_matches(name, FORMATS, 1))
            raise UserError(f"activation_format: {error}{hint}") from None
        if not signed:
            raise UserError(f"activation_format {name} has no sign; choose a format with one")
    # Set for all arms, these are in use as long as one of them rounds.
    in_use = {t.arm for t in trials if t.config["train"]["activation_format"] != UNROUNDED}
    for key in ("round_before_affine", "round_gradients"):
        for trial in trials:
            idle = (
                trial.arm not in in_use
                if key in trial.settings.keys() - trial.condition
                else not in_use
            )
            if trial.config["train"][key] and idle:
                raise UserError(
                    f"{key} would be ignored in arms.{trial.arm}, which has no activation_format; "
                    'add one, such as "float8_e4m3fn"'
                )


def check_paper(table: Json) -> Json:
    for key in table:
        check_key(key, list(keys_of(Paper)), f"paper.{key}")
    try:
        return asdict(TypeAdapter(Paper).validate_python(table))
    except ValidationError as error:
        raise UserError(_explain(error, "paper")) from None


@cache
def _adapter(table: type, key: str) -> TypeAdapter[Any]:
    # Arguments for the user's function are stored with the trial, so they must fit in JSON.
    annotation = dict[str, JsonValue] if key == "args" else keys_of(table)[key]
    return TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))


def _explain(error: ValidationError, where: str) -> str:
    problem = error.errors()[0]
    given = problem["input"]
    where = ".".join([where, *(part for part in problem["loc"] if isinstance(part, str))])
    expected = re.sub(r"^\w+ should", "must", problem["msg"])
    expected = expected.replace("a valid dictionary", "a table").replace("a valid", "of type")
    # pydantic spells out 1e-18 in full.
    expected = re.sub(r"[\d.]{13,}", lambda number: f"{float(number[0]):g}", expected)
    message = f"{where} {expected}, got {given!r:.80}"
    if problem["type"] == "literal_error" and isinstance(given, str):
        choices = problem["ctx"]["expected"].split("'")[1::2]
        return message + "".join(
            f'; did you mean "{match}"?' for match in get_close_matches(given.lower(), choices, 1)
        )
    if isinstance(given, str) and problem["type"] in {"int_type", "float_type", "bool_type"}:
        return f"{message}; numbers, true and false are written without quotes"
    return message
