"""Read a study file, a preset or a dict into plain tables, and apply the overrides of --set."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from trimnorm.common.names import nearest
from trimnorm.common.user_code import reference_to
from trimnorm.errors import UserError
from trimnorm.study.presets import preset_names, preset_path
from trimnorm.study.schema import Json

MAX_TRIALS = 100_000
MAX_BYTES = 4 * 2**20  # of a file
MAX_VALUES = 1_000_000  # in a dict
# The keys that take a module:function, by their top table.
_FUNCTION_KEYS = {
    "data": ("name",),
    "model": ("name", "loss"),
    "arms": ("norm",),
    "metrics": ("function",),
}


@dataclass(frozen=True)
class Source:
    """A study as its author wrote it, not yet checked."""

    name: str  # for a study that does not name itself
    base: Path  # relative paths start here
    tables: Json
    overridden: tuple[str, ...] = ()


def read_source(study: str, overrides: Sequence[str] = ()) -> Source:
    """Read the study file at a path, or the preset of that name."""
    path = Path(study).expanduser()
    if study in preset_names() and not path.is_file():
        path, base = preset_path(study), Path.cwd()
    elif path.is_dir():
        raise UserError(f"{study} is a folder; give a study file or a preset's name")
    elif path.exists():
        base = path.absolute().parent
    else:
        hint = "" if path.suffix or path.name != study else nearest(study, preset_names())
        raise UserError(f"{study} is neither a file nor a preset{hint}")
    tables = _parse(path)
    overridden = tuple(_override(tables, assignment) for assignment in overrides)
    return Source(path.stem, base, tables, overridden)


def source_from_dict(
    study: Mapping[str, object], name: str, overrides: Sequence[str] = ()
) -> Source:
    """Copy a dict into what a study file would hold, with a reference for each function."""
    room = MAX_VALUES

    def plain(value: object, keys: tuple[str, ...]) -> Any:
        nonlocal room
        where = ".".join(keys) or "a study"
        if isinstance(value, Mapping | list | tuple | range | np.ndarray):
            # Counted before it is expanded. A range can be too long even for `len`.
            sized = value[: room + 1] if isinstance(value, range) else value
            room -= sized.size if isinstance(sized, np.ndarray) else len(sized)
            if room < 0:
                raise UserError(
                    f"{where:.80} takes the study past the limit of {MAX_VALUES:,} values, and "
                    f"a study has at most {MAX_TRIALS:,} trials; shorten it"
                )
        if isinstance(value, Mapping):
            if odd := [key for key in value if not isinstance(key, str)]:
                raise UserError(f"the keys of {where} must be text, got {odd[0]!r}")
            return {key: plain(item, (*keys, key)) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [plain(item, keys) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if callable(value) and keys[-1] in _FUNCTION_KEYS.get(keys[0], ()) and "args" not in keys:
            if isinstance(value, nn.Module) and keys[-1] in ("name", "norm"):
                raise UserError(
                    f"{where} is a {type(value).__name__}; give a function that builds one, "
                    "since each trial needs its own"
                )
            return reference_to(value, "_".join(keys))
        return value

    try:
        tables = plain(study, ())
    except RecursionError:
        raise UserError(
            "the study holds itself; give a dict that a study file could hold"
        ) from None
    overridden = tuple(_override(tables, assignment) for assignment in overrides)
    return Source(name, Path.cwd(), tables, overridden)


def _parse(path: Path) -> Json:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES // 2**20} MiB, too large for a study file")
        return tomllib.loads(text)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it with the encoding UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # The line's repr shows what the eye misses, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = repr(text.split("\n")[int(place[1]) - 1][:120]) if place else ""
        raise UserError(f"{path} is not valid TOML: {error} {line}".rstrip()) from error


def _override(tables: Json, assignment: str) -> str:
    """Apply one KEY=VALUE and return the key. An empty value removes the key."""
    dotted, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not dotted:
        raise UserError(f"--set takes KEY=VALUE, such as train.epochs=1, got {assignment!r}")
    *parents, key = dotted.split(".")
    table = tables
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise UserError(f"--set {dotted}: {parent} is not a table")
    if not text:
        if key not in table:
            raise UserError(f"--set {dotted}= has nothing to remove{nearest(key, list(table))}")
        del table[key]
        return dotted
    table[key] = _parse_value(text)
    if dotted == "data.path" and isinstance(table[key], str):
        # The shell completes a path from where the user stands, not from the study file.
        table[key] = str(Path(table[key]).expanduser().absolute())
    return dotted


def _parse_value(text: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # The shell has eaten the quotes: adamw, or [sgd, adamw].
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text
