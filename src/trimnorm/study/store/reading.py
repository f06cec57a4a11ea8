"""Read stored JSON into records, and name the file and the remedy where it is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from trimnorm.errors import UserError

FORMAT_VERSION = 2  # of study.json, trial.json and checkpoint.pt


@contextmanager
def reading(path: Path, remedy: str, place: str = "") -> Iterator[None]:
    """Turn whatever goes wrong in reading and checking a file into a `UserError`.

    Args:
        path: the file.
        remedy: what the user can do about it.
        place: where in the file, such as "line 3: ".
    """
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        if isinstance(error, ValidationError):
            cause = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
                for problem in error.errors()[:2]
            )
        raise UserError(
            f"{path} is damaged or not trimnorm's ({place}{cause}); {remedy}"
        ) from error


def check_version(version: int, path: Path | str, newest: int = FORMAT_VERSION) -> None:
    """Refuse a file that a later release wrote."""
    if version > newest:
        raise UserError(
            f"{path} has format_version {version}, and this release reads up to {newest}; "
            "upgrade trimnorm"
        )
