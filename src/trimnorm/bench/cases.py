"""The shapes and inputs that the layers are timed on."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from trimnorm.bench.records import Setup

Shape = tuple[int, ...]
Operation = Literal["norm", "norm + ReLU", "norm + residual + ReLU", "group norm"]
LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}

# Channels and side of every distinct norm input of ResNet-50 at 224 pixels.
_RESNET50 = [(64, 112), (64, 56), (128, 56), (256, 56), (128, 28), (256, 28), (512, 28)]
_RESNET50 += [(256, 14), (512, 14), (1024, 14), (512, 7), (2048, 7)]
# The end of each of its stages at 800 × 1344 pixels.
DETECTION = [(2, 256, 200, 336), (2, 512, 100, 168), (2, 1024, 50, 84), (2, 2048, 25, 42)]
SMALL = [(8, 16, 8, 8), (64, 128), (256, 512), (32, 2048), (64, 64, 7, 7)]
GROUPS = 32


def resnet50(batch: int) -> list[Shape]:
    """Each distinct shape that a norm of ResNet-50 gets."""
    return [(batch, channels, side, side) for channels, side in _RESNET50]


def stage_ends(batch: int) -> list[Shape]:
    """The shapes that end ResNet-50's four stages."""
    return [(batch, 256 << stage, 56 >> stage, 56 >> stage) for stage in range(4)]


def dtypes(setup: Setup) -> list[torch.dtype]:
    """The dtypes to time on this device, with its usual one first."""
    if setup.device.type == "cuda":
        return [torch.float16, torch.bfloat16, torch.float32]
    return [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@dataclass(frozen=True)
class Case:
    """All that is the same within one table."""

    layout: str
    dtype: torch.dtype
    operation: Operation = "norm"
    tails: bool = True
    threshold: float | None = 4.0
    backend: str | None = None  # that the caller forces

    def __str__(self) -> str:
        parts = [self.operation, self.layout, str(self.dtype).removeprefix("torch.")]
        parts += ["Gaussian input"] * (not self.tails)
        parts += ["threshold=None"] * (self.threshold is None)
        parts += [f"{self.backend} backend"] * (self.backend is not None)
        return ", ".join(parts)

    def input(self, shape: Shape, device: torch.device) -> Tensor:
        """Random values. With tails, 1.2% are six times as large, which puts 0.5% beyond 4σ."""
        x = torch.randn(shape, device=device)
        if self.tails:
            x = torch.where(torch.rand(shape, device=device) < 0.012, 6 * x, x)
        layout = LAYOUTS[self.layout] if len(shape) == 4 else torch.contiguous_format
        return x.to(self.dtype).contiguous(memory_format=layout)
