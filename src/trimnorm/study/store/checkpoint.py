"""A trial's checkpoint: tensors and plain values only, so it loads with `weights_only=True`."""

import hashlib
import io
from pathlib import Path
from zipfile import ZipFile

import torch
from torch import nn

from trimnorm.errors import UserError
from trimnorm.study.store.folder import write_atomically
from trimnorm.study.store.records import CHECKPOINT_FILE, FORMAT_VERSION, Json, check_version


def save_checkpoint(trial_folder: Path, state: Json) -> None:
    # Through memory, because torch reports a full disk as a failed internal assertion.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    write_atomically(trial_folder / CHECKPOINT_FILE, buffer.getbuffer())


def load_checkpoint(trial_folder: Path) -> Json | None:
    path = trial_folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    try:
        state = torch.load(_verified(content), map_location="cpu", weights_only=True)
        version = state["format_version"]
    except MemoryError:
        raise
    except Exception as error:  # a damaged header raises errors of many types
        raise UserError(f"{path} is damaged; delete it to run that trial from its start") from error
    check_version(version, path)
    return state


def _verified(archive: bytes) -> io.BytesIO:
    """A new zip of the same entries, each checked against its CRC, which `torch.load` ignores.

    Testing the old one is not enough: torch heeds bits of its directory that no checksum covers.
    """
    buffer = io.BytesIO()
    with ZipFile(io.BytesIO(archive)) as stored, ZipFile(buffer, "w") as checked:
        for name in stored.namelist():
            checked.writestr(name, stored.read(name))
    buffer.seek(0)
    return buffer


def weights_sha256(model: nn.Module) -> str:
    """Of the parameters' and buffers' names and bytes, whatever their device and memory format."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
