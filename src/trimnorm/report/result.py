"""The base class of everything that `inspect`, `sensitivity` and `sweep` return."""

import json
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from trimnorm.common.files import write_file
from trimnorm.common.tables import encodable
from trimnorm.errors import UserError
from trimnorm.report.page import in_frame

RecordT = TypeVar("RecordT")
Json = dict[str, Any]  # an object as `json.loads` returns it


class Result(ABC, Generic[RecordT]):
    """A result that prints as a summary, shows as a page in a notebook, and saves to a file.

    A subclass sets `noun`, and says how its record reads as text (`_summary`) and as a page
    (`_page`). One whose record is not made of JSON's types also overrides `to_dict`.

    Args:
        record: The figures. They are kept, not copied.

    Examples:
        >>> found = trimnorm.inspect(model, batches)
        >>> print(found)
        >>> found.save("found.html")
    """

    noun: ClassVar[str]  # names the result in errors and in a notebook, as "inspection"
    suffixes: ClassVar[tuple[str, ...]] = (".html", ".htm", ".json")  # that `save` accepts

    def __init__(self, record: RecordT) -> None:
        self._record = record

    def to_dict(self) -> Json:
        """Copy every figure into plain dicts and lists.

        Returns:
            The figures, under the JSON file's keys. None stands for a number that is not finite.

        Examples:
            >>> found.to_dict()["layers"][0]["name"]
            'bn1'
        """
        return pickle.loads(pickle.dumps(self._record))  # many times faster than deepcopy

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result to a file, whole or not at all.

        Args:
            path: Its suffix picks the form: `.html` for a self-contained page, `.json` for the
                figures, and for an inspection `.csv` for the suspects. Missing folders are made.

        Raises:
            UserError: If the suffix is another, or the file cannot be written.

        Examples:
            >>> found.save("reports/found.html")
        """
        path = self.check_destination(path)
        write_file(path, self._file_text(path.suffix.lower()))

    @classmethod
    def check_destination(cls, path: str | PathLike[str]) -> Path:
        """Return `path` if `save` accepts it, so that a command can fail before its work."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in cls.suffixes or path.is_dir():
            choices = " or ".join(f"a {suffix}" for suffix in cls.suffixes if suffix != ".htm")
            raise UserError(f"cannot save the {cls.noun} as {path}; name {choices} file")
        return path

    def __repr__(self) -> str:
        return encodable(self._summary())

    def _repr_html_(self) -> str:
        return in_frame(self._page(), f"trimnorm {self.noun}")

    def _file_text(self, suffix: str) -> str:
        """The contents of a file with one of `suffixes`."""
        if suffix == ".json":
            return json.dumps(self.to_dict(), allow_nan=False, separators=(",", ":"))
        return self._page()

    @abstractmethod
    def _summary(self) -> str:
        """The text that `print` shows."""

    @abstractmethod
    def _page(self) -> str:
        """The self-contained HTML page."""


def read_record(
    path: str | PathLike[str],
    schema: type[RecordT],
    version: int,
    upgrade: Callable[[Json], Json],
) -> RecordT:
    """Read a JSON file that `Result.save` wrote, in this release or an earlier one.

    Args:
        path: The file.
        schema: The record's type, such as a `typing_extensions.TypedDict`. Pydantic checks it.
        version: The `format_version` that this release writes.
        upgrade: Brings a record of an earlier `format_version` up to date. It is not called on
            one that is current.

    Returns:
        The record, in the current format.

    Raises:
        UserError: If the file is unreadable, damaged, of another kind, or from a later release.
    """
    from pydantic import TypeAdapter, ValidationError  # `trimnorm bench` runs without it

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    remedy = "give a .json file as save() wrote it"
    try:
        stored = json.loads(Path(path).expanduser().read_bytes(), parse_constant=refuse)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path} as JSON: {error}; {remedy}") from error
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise UserError(f"{path} has no format_version; {remedy}")
    if stored["format_version"] > version:
        raise UserError(
            f"{path} has format_version {stored['format_version']}, but this release reads up to "
            f"{version}; upgrade trimnorm"
        )
    try:
        current = upgrade(stored) if stored["format_version"] < version else stored
        return TypeAdapter(schema).validate_python(current)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (LookupError, TypeError, AttributeError) as error:  # in `upgrade`, before any check
        cause = f"{type(error).__name__}: {error}"
    raise UserError(f"{path} is damaged, or holds another kind of result ({cause}); {remedy}")
