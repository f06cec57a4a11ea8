"""Turn a device's name, as in `--device`, into a device that exists."""

import re

import torch

from trimnorm.errors import UserError


def choose_device(name: str) -> torch.device:
    """Return the device of that name; for "auto", a GPU if torch sees one, and else the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)):
        raise UserError(f"device {name!r} is not available; use auto, cpu, cuda or cuda:N")
    if name != "cpu" and int(match[1] or 0) >= gpus:
        remedy = "use --device cpu"
        if torch.version.cuda and not gpus:
            remedy += (
                f", or check that the driver supports this torch's CUDA {torch.version.cuda} and "
                "that its libraries are on LD_LIBRARY_PATH"
            )
        raise UserError(f"device {name} is not available: torch sees {gpus} GPUs; {remedy}")
    return torch.device(name)
