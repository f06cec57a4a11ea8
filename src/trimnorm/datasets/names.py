"""The endings of messages about a wrong name or path."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from trimnorm.errors import UserError

_MOST_LISTED = 12


def nearest(given: str, valid: Iterable[str]) -> str:
    """Suggest the valid name nearest to `given`, or list the first few where none is near."""
    by_lower_case = {name.lower(): name for name in valid}
    for match in difflib.get_close_matches(given.lower(), by_lower_case, n=1):
        return f'; did you mean "{by_lower_case[match]}"?'
    names = list(by_lower_case.values())
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"; expected one of {', '.join(names[:_MOST_LISTED])}{more}" if names else ""


def resolve(given: str, base: Path) -> Path:
    return (base / Path(given).expanduser()).absolute()


def existing_path(key: str, given: str, base: Path) -> Path:
    """The file or folder that the setting `key` names, relative to `base`."""
    path = resolve(given, base)
    if not path.exists():
        siblings = sorted(entry.name for entry in path.parent.glob("[!.]*"))
        raise UserError(f'{key} is "{given}", but there is no {path}{nearest(path.name, siblings)}')
    return path
