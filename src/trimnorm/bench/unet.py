"""A U-Net as users write one, for the benchmark and the evidence on compression."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Norm = Callable[[int], nn.Module]


class UNet(nn.Module):
    """The classic U-Net, with two convolutions on each level of the way down and of the way up.

    Args:
        norm: Makes a norm for a number of channels.
        widths: The channels on each level, from full resolution down.
        dims: 2 for images, 3 for volumes.
        channels: Of the input.
        classes: Channels of the output.
    """

    def __init__(
        self,
        norm: Norm = nn.BatchNorm2d,
        widths: tuple[int, ...] = (32, 64, 128, 256),
        dims: int = 2,
        channels: int = 1,
        classes: int = 2,
    ) -> None:
        super().__init__()
        conv, upsample, self.pool = {
            2: (nn.Conv2d, nn.ConvTranspose2d, nn.MaxPool2d(2)),
            3: (nn.Conv3d, nn.ConvTranspose3d, nn.MaxPool3d(2)),
        }[dims]
        down, up = pairwise((channels, *widths)), list(pairwise(widths[::-1]))
        self.down = nn.ModuleList(Level(conv, norm, before, after) for before, after in down)
        self.upsample = nn.ModuleList(upsample(before, after, 2, 2) for before, after in up)
        self.up = nn.ModuleList(Level(conv, norm, 2 * after, after) for _, after in up)
        self.head = conv(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down[:-1]:
            skips.append(level(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for upsample, level in zip(self.upsample, self.up, strict=True):
            x = torch.cat([skips.pop(), upsample(x)], 1)
            x = level(x)
        return self.head(x)


class Level(nn.Module):
    """Two convolutions, each with a norm and a ReLU."""

    def __init__(self, conv: Callable[..., nn.Module], norm: Norm, before: int, after: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = conv(before, after, 3, padding=1, bias=False), norm(after)
        self.conv2, self.norm2 = conv(after, after, 3, padding=1, bias=False), norm(after)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm1(self.conv1(x)))
        return F.relu(self.norm2(self.conv2(x)))
