"""A trial's checkpoint: tensors and plain values only, so it loads with `weights_only=True`."""

import hashlib
import io
from pathlib import Path
from zipfile import ZipFile

import torch
from torch import nn

from trimnorm.common.files import write_file
from trimnorm.errors import UserError
from trimnorm.study.schema import Json
from trimnorm.study.store.reading import FORMAT_VERSION, check_version
from trimnorm.study.store.records import CHECKPOINT_FILE


def save_checkpoint(trial_folder: Path, state: Json) -> None:
    """Replace a trial's checkpoint."""
    # Through memory, because torch reports a full disk as a failed internal assertion.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    write_file(trial_folder / CHECKPOINT_FILE, buffer.getbuffer())


def load_checkpoint(trial_folder: Path) -> Json | None:
    """Return a trial's checkpoint on the CPU, checked against its checksums, if it has one."""
    path = trial_folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    try:
        # torch.load ignores the CRCs, and heeds bits of the zip's directory that none covers. So
        # it gets a new zip, of entries that were checked as they were read.
        checked = io.BytesIO()
        with ZipFile(io.BytesIO(content)) as stored, ZipFile(checked, "w") as copy:
            for name in stored.namelist():
                copy.writestr(name, stored.read(name))
        checked.seek(0)
        state = torch.load(checked, map_location="cpu", weights_only=True)
        version = state["format_version"]
    except MemoryError:
        raise
    except Exception as error:  # a damaged header raises errors of many types
        raise UserError(f"{path} is damaged; delete it to run that trial from its start") from error
    check_version(version, path)
    if version < FORMAT_VERSION:
        from trimnorm.migrations.studies import upgrade_checkpoint

        return upgrade_checkpoint(state)
    return state


def weights_sha256(model: nn.Module) -> str:
    """Digest the names and bytes of a model's state, whatever its device and memory format."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
