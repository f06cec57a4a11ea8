"""Names and paths as users write them, and the endings of messages about wrong ones."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from trimnorm.errors import UserError

_MOST_LISTED = 12


def suggestion(given: str, valid: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in valid}
    matches = difflib.get_close_matches(given.lower(), by_lower_case, n=1)
    return f'; did you mean "{by_lower_case[matches[0]]}"?' if matches else ""


def nearest(given: str, valid: Iterable[str]) -> str:
    """Suggest the valid name nearest to `given`, or list the first few where none is near."""
    names = list(dict.fromkeys(valid))
    if hint := suggestion(given, names):
        return hint
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"; expected one of {', '.join(names[:_MOST_LISTED])}{more}" if names else ""


def composed(name: str) -> str:
    """With é as one character. Names from macOS often have two, an e and an accent."""
    return unicodedata.normalize("NFC", name)


def slug(text: str) -> str:
    """Any text as one short, visible file name. Trials' folders are named by it, so it is fixed."""
    return re.sub(r"[^\w.-]+", "_", composed(text))[:48].strip("._") or "unnamed"


def as_on_disk(name: str, folder: Path) -> str:
    """The name of a file below `folder`, with its accents in the form that the file has."""
    spellings = name, composed(name), unicodedata.normalize("NFD", name)
    return next((each for each in spellings if os.path.exists(folder / each)), name)


def resolve(given: str, base: Path) -> Path:
    return (base / as_on_disk(str(Path(given).expanduser()), base)).absolute()


def existing_path(key: str, given: str, base: Path) -> Path:
    """The file or folder that the setting `key` names, relative to `base`."""
    path = resolve(given, base)
    if not path.exists():
        # For a folder "imagenet", the study's own imagenet.toml is near, but no help.
        siblings = sorted(path.parent.glob("[!.]*"))
        alike = [entry.name for entry in siblings if entry.is_file() == bool(path.suffix)]
        remedy = suggestion(path.name, alike) or f"; put it there, or set {key} to where it is"
        raise UserError(f'{key} is "{given}", but there is no {path}{remedy}')
    return path
