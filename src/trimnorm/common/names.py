"""Resolve names and paths as users write them, and suggest the right one for a wrong one."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from trimnorm.errors import UserError

_MOST_LISTED = 12


def suggestion(given: str, valid: Iterable[str]) -> str:
    """Return '; did you mean "NAME"?' to end a message with, or "" if no name is near."""
    by_lower_case = {name.lower(): name for name in valid}
    matches = difflib.get_close_matches(given.lower(), by_lower_case, n=1)
    return f'; did you mean "{by_lower_case[matches[0]]}"?' if matches else ""


def nearest(given: str, valid: Iterable[str]) -> str:
    """Return a `suggestion`, or where no name is near, a list of the first few valid ones."""
    names = list(dict.fromkeys(valid))
    if hint := suggestion(given, names):
        return hint
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"; expected one of {', '.join(names[:_MOST_LISTED])}{more}" if names else ""


def composed(name: str) -> str:
    """Return a name in Unicode's composed form. On macOS, é is often an e and an accent."""
    return unicodedata.normalize("NFC", name)


def slug(text: str) -> str:
    """Turn any text into a short, visible file name. Stored folders are found by it: keep it."""
    return re.sub(r"[^\w.-]+", "_", composed(text))[:48].strip("._") or "unnamed"


def as_on_disk(name: str, folder: Path) -> str:
    """Return the name of a file below `folder`, with its accents in the form that it has there."""
    spellings = name, composed(name), unicodedata.normalize("NFD", name)
    return next((each for each in spellings if os.path.exists(folder / each)), name)


def resolve(given: str, base: Path) -> Path:
    """Return the absolute path that a user means: from their home after ~, or else from `base`."""
    return (base / as_on_disk(str(Path(given).expanduser()), base)).absolute()


def existing_path(key: str, given: str, base: Path) -> Path:
    """`resolve` the path that the setting `key` gives, and refuse it if nothing is there."""
    path = resolve(given, base)
    if not path.exists():
        # For a folder "imagenet", the study's own imagenet.toml is near, but no help.
        siblings = sorted(path.parent.glob("[!.]*"))
        alike = [entry.name for entry in siblings if entry.is_file() == bool(path.suffix)]
        remedy = suggestion(path.name, alike) or f"; put it there, or set {key} to where it is"
        raise UserError(f'{key} is "{given}", but there is no {path}{remedy}')
    return path
