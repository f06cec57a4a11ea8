"""The one way that trimnorm saves a file: whole, or not at all."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from trimnorm.errors import UserError


def write_file(path: str | os.PathLike[str], content: str | bytes | memoryview) -> None:
    """Write a file beside `path`, flush it to the disk, and rename it into place.

    Missing folders are made. An existing file keeps its permissions, and a symbolic link stays
    one. A process that is killed meanwhile leaves a hidden `.*.partial` file.

    Args:
        path: the file to create or replace.
        content: bytes, or text to store as UTF-8.

    Raises:
        UserError: if it cannot be written. What was at `path` is then unchanged.
    """
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")  # it may quote invalid file names
    target = Path(os.path.realpath(Path(path).expanduser()))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        # A rename would replace a device or a read-only file without complaint.
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError("it is read-only, or not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Nothing saved earlier is harmed; "
            "make that place writable or choose another, and try again"
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
