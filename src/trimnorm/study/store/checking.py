"""Stored JSON to records, refusing what an edit or a fault has left wrong.

Each function raises `ValueError` with the cause; `blaming` adds the file and the remedy.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from trimnorm.errors import UserError

Record = TypeVar("Record")

_hints = cache(get_type_hints)


@contextmanager
def blaming(path: Path, remedy: str, place: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is damaged or not trimnorm's ({place}{cause}); {remedy}"
        ) from error


def build(record: type[Record], stored: Any) -> Record:
    """A key that is newer than the file takes its default; one newer than the record is ignored."""
    if not isinstance(stored, dict):
        raise ValueError(f"{stored!r:.40} stands in place of a table")
    hints, values = _hints(record), {}  # type: ignore[arg-type]
    for key in fields(record):  # type: ignore[arg-type]
        if key.name in stored:
            values[key.name] = _read(hints[key.name], stored[key.name], key.name)
        elif near := misspelling(key.name, stored.keys() - hints):
            raise ValueError(f"the key {near!r} should be {key.name!r}")
        elif key.default is key.default_factory is MISSING:
            raise KeyError(key.name)
    return record(**values)


def misspelling(absent: str, unknown: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(absent, unknown, 1, cutoff=0.75)), None)


def check_numbers(table: dict[str, Any]) -> None:
    _read(dict[str, float | None], table, "the table")


def _read(hint: Any, value: Any, key: str) -> Any:
    if not issubclass(type(value), _classes(hint)):
        raise ValueError(f"{key} cannot be {value!r:.40}")
    if isinstance(hint, type) and is_dataclass(hint):
        return build(hint, value)
    if get_origin(hint) is list:
        return [_read(get_args(hint)[0], item, key) for item in value]
    if get_origin(hint) is dict:
        return {name: _read(get_args(hint)[1], item, name) for name, item in value.items()}
    return value


@cache
def _classes(hint: Any) -> tuple[type, ...]:
    """Those that a value of this type has in JSON."""
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return sum(map(_classes, get_args(hint)), ())
    if origin is Literal:
        return tuple(map(type, get_args(hint)))
    if is_dataclass(hint):
        return (dict,)
    return {float: (int, float), Any: (object,)}.get(hint, (origin or hint,))
