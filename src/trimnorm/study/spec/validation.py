"""Checks values against the schema, and words what is wrong for the file's author."""

from collections.abc import Sequence
from dataclasses import asdict
from difflib import get_close_matches
from functools import cache
from typing import Any, get_origin, get_type_hints

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError

from trimnorm.common.names import nearest, suggestion
from trimnorm.common.user_code import is_reference
from trimnorm.datasets import DataConfig
from trimnorm.errors import UserError
from trimnorm.formats import FORMATS, get_format
from trimnorm.study.arms.norms import scaling_of
from trimnorm.study.schema import SHARED, TABLES, UNROUNDED, Header, NormConfig, Paper
from trimnorm.study.store.records import Json, Trial

_HOMES: dict[str, type] = {
    "at the top of the file, above every table": Header,
    **{f"in [{name}]": TABLES[name] for name in SHARED},
    "in an arm's table": NormConfig,
}
# What a value must be, by pydantic's type of error. The braces are filled from the error's ctx.
_EXPECTED = {
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "be of type integer"),
    **dict.fromkeys(("float_type", "float_parsing"), "be of type number"),
    **dict.fromkeys(("dict_type", "dataclass_type"), "be a table"),
    **dict.fromkeys(("too_short", "string_too_short"), "not be empty"),
    "bool_type": "be of type boolean",
    "string_type": "be of type string",
    "list_type": "be of type list",
    "finite_number": "be a finite number",
    "greater_than": "be greater than {gt:.10g}",
    "greater_than_equal": "be greater than or equal to {ge:.10g}",
    "less_than": "be less than {lt:.10g}",
    "less_than_equal": "be less than or equal to {le:.10g}",
    "literal_error": "be {expected}",
    "invalid-json-value": "be a value that JSON can hold",
    "missing": "be given",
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


def is_varied(table: type, key: str, value: Any) -> bool:
    """A list varies its key, unless the key takes a list; then a list of lists does."""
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


def check_labels(trials: Sequence[Trial]) -> None:
    """A report tells arms apart by their labels, and would pool two that share one."""
    seen = set()
    for trial in trials:
        if (place := (repr(trial.condition), trial.label, trial.seed)) in seen:
            raise UserError(
                f'arms.{trial.arm} makes a second arm labelled "{trial.label}"; give its lists '
                "values that read differently, or put them in arms of their own"
            )
        seen.add(place)


def check_controls(trials: Sequence[Trial]) -> None:
    """Refuse settings that are fine alone, but together defeat their purpose."""
    for trial in trials:
        train = trial.config.train
        _check_own_arm(trial)
        if train.clip_norm and scaling_of(trial.config.norm).stands_in:
            raise UserError(
                f"arms.{trial.arm} cannot use clip_norm: a twin or compensated arm rescales γ's "
                "gradient, so clipping would make it another training; remove clip_norm"
            )
        if train.rounds and train.round_gradients and train.precision == "float16":
            raise UserError(
                f"arms.{trial.arm} cannot use round_gradients in float16: the loss scale would "
                'saturate the rounded gradients; use precision = "bfloat16" or "float32"'
            )
    for name in {trial.config.train.activation_format for trial in trials} - {UNROUNDED}:
        try:
            signed = get_format(name).signed
        except UserError as error:
            raise UserError(f"activation_format: {error}{suggestion(name, FORMATS)}") from None
        if not signed:
            raise UserError(f"activation_format {name} has no sign; choose a format with one")
    # Set for all arms, these are in use as long as one of them rounds.
    in_use = {t.arm for t in trials if t.config.train.rounds}
    for key in ("round_before_affine", "round_gradients"):
        for trial in trials:
            idle = (
                trial.arm not in in_use
                if key in trial.settings.keys() - trial.condition
                else not in_use
            )
            if getattr(trial.config.train, key) and idle:
                raise UserError(
                    f"{key} would be ignored in arms.{trial.arm}, which has no activation_format; "
                    'add one, such as "float8_e4m3fn"'
                )


def _check_own_arm(trial: Trial) -> None:
    config, arm = trial.config, f"arms.{trial.arm}"
    if config.data.validate_on_train and "train_limit" in trial.settings.keys() - trial.condition:
        raise UserError(
            f"{arm}.train_limit would change the validation set too, since data.validate_on_train "
            "is set; remove one of the two"
        )
    reasons = {
        "sync_norm": "only your function can build a layer that shares its statistics",
        "round_before_affine": "only your layer knows where it applies γ and β",
    }
    for key, reason in reasons.items():
        if is_reference(config.norm.norm) and getattr(config.train, key):
            raise UserError(f"{arm} cannot use {key}: {reason}; set {key} = false in that arm")


def check_corruption(trials: Sequence[Trial]) -> None:
    """Refuse a key about corrupted samples that no trial of the study would read."""
    data, train = ([getattr(t.config, table) for t in trials] for table in ("data", "train"))
    chosen = {
        "corrupt_kind": any(table.corrupt_kind != "scaled" for table in data),
        "drop_corrupted": any(table.drop_corrupted for table in train),
        "clip_inputs": any(table.clip_inputs for table in train),
    }
    for key, is_set in chosen.items():
        if is_set and not any(table.corrupt_fraction for table in data):
            raise UserError(
                f"{key} would be ignored, since no sample is corrupted; remove it, "
                "or set corrupt_fraction in [data], such as 0.01"
            )
    scales = any(table.corrupt_kind == "scaled" for table in data)
    if not scales and any(table.corrupt_scale != DataConfig.corrupt_scale for table in data):
        raise UserError('corrupt_scale is read by corrupt_kind = "scaled" alone; remove it')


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
    kind, given, ctx = problem["type"], problem["input"], problem.get("ctx", {})
    where = ".".join([where, *(part for part in problem["loc"] if isinstance(part, str))])
    expected = _EXPECTED.get(kind, "be another value").format_map(ctx)
    message = f"{where} must {expected}, got {given!r:.80}"
    if kind == "literal_error" and isinstance(given, str):
        return message + suggestion(given, ctx["expected"].split("'")[1::2])
    if isinstance(given, str) and kind in {"int_type", "float_type", "bool_type"}:
        return f"{message}; numbers, true and false are written without quotes"
    return message
