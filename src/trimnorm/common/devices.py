"""From `--device` to a device that exists."""

import re

import torch

from trimnorm.errors import UserError


def choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)):
        raise UserError(f"device {name!r} is not available; use auto, cpu, cuda or cuda:N")
    if name != "cpu" and int(match[1] or 0) >= gpus:
        raise UserError(f"device {name} is not available: torch sees {gpus} GPUs; use --device cpu")
    return torch.device(name)
