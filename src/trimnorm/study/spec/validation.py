"""Check values against the schema with pydantic, and word what is wrong for the file's author."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from typing import Any, NoReturn, get_type_hints

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError

from trimnorm.common.names import nearest, suggestion
from trimnorm.errors import UserError
from trimnorm.study import schema
from trimnorm.study.schema import Json, StudyFile
from trimnorm.study.store.reading import check_version

_HOMES: dict[str, type] = {
    "at the top of the file, above every table": StudyFile,
    **{f"in [{name}]": schema.TABLES[name] for name in schema.SHARED},
    "in an arm's table": schema.NormConfig,
}
_NESTED_TABLES: dict[str, type] = {
    "metrics": schema.OwnMetric,
    "paper": schema.Paper,
    "figures": schema.PaperFigure,
    "rankings": schema.PaperRanking,
    "order": schema.PaperEntry,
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
}


@cache
def keys_of(table: type) -> dict[str, type]:
    """Return the keys of one of the schema's classes, with their annotations."""
    return get_type_hints(table, include_extras=True)


def check_file(tables: Json) -> StudyFile:
    """Check all of a study but for the tables whose values may be lists to sweep."""
    # A newer file may have keys that this release would take for typos, so its version goes first.
    if isinstance(version := tables.get("format_version"), int):
        check_version(version, "the study file", StudyFile.format_version)
    try:
        return _adapter(StudyFile).validate_python(tables)
    except ValidationError as error:
        _refuse(error, [])


def check_value(table: type, key: str, value: object, where: str) -> Any:
    """Return a value as its key's type: an integer that is given for a float becomes a float."""
    try:
        return _adapter(table, key).validate_python(value)
    except ValidationError as error:
        _refuse(error, [where])


def check_distinct(values: Iterable[object], where: str) -> None:
    """Refuse a list that holds a value twice."""
    seen = set()
    for value in map(repr, values):
        if value in seen:
            raise UserError(f"{where} lists {value} twice; give each value once")
        seen.add(value)


def refuse_key(key: str, valid: Iterable[str], where: str) -> NoReturn:
    """Refuse an unknown key, with the table that it belongs in or the valid key nearest to it."""
    homes = [home for home, table in _HOMES.items() if key in keys_of(table)]
    if homes and not get_close_matches(key, valid, cutoff=0.8):
        raise UserError(f"unknown key {where}; {key} belongs {' or '.join(homes)}") from None
    raise UserError(f"unknown key {where}{nearest(key, valid)}") from None


@cache
def _adapter(table: type, key: str | None = None) -> TypeAdapter[Any]:
    if key is None:
        return TypeAdapter(table)
    # Arguments for the user's function are stored with the trial, so they must fit in JSON.
    annotation = dict[str, JsonValue] if key == "args" else keys_of(table)[key]
    return TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))


def _refuse(error: ValidationError, place: list[str]) -> NoReturn:
    # A misspelt key also leaves the right one missing, and is the better thing to hear of.
    problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
    kind, given, ctx = problem["type"], problem["input"], problem.get("ctx", {})
    *parents, key = keys = [*place, *(part for part in problem["loc"] if isinstance(part, str))]
    where = ".".join(keys)
    if kind == "missing":
        raise UserError(f"{'.'.join(parents)} has no {key}; add it") from None
    if kind == "unexpected_keyword_argument":
        inner = parents[:1] if parents[:1] == ["metrics"] else parents[-1:]
        refuse_key(key, keys_of(_NESTED_TABLES[inner[0]] if inner else StudyFile), where)
    if keys == ["metrics", "judge_by"]:
        refuse_key(key, [], where)

    expected = _EXPECTED.get(kind, "be another value").format_map(ctx)
    message = f"{where} must {expected}, got {given!r:.80}"
    if isinstance(given, str) and kind == "literal_error":
        message += suggestion(given, ctx["expected"].split("'")[1::2])
    elif isinstance(given, str) and kind in ("int_type", "float_type", "bool_type"):
        message += "; numbers, true and false are written without quotes"
    raise UserError(message) from None
