"""Train a U-Net on three times the batch, in the memory that the stock model needs for one.

    python examples/unet_memory.py

The pictures are made up: bright discs and squares in noise, of which the discs are to be found.
"""

import contextlib
import itertools
import os

import torch
import torch.nn.functional as F
from torch import nn

import trimnorm

BATCH, SIZE = 4, 128


class UNet(nn.Module):
    """One level of a U-Net, around the levels below it."""

    def __init__(self, inputs, width, depth):
        super().__init__()
        self.down = convolutions(inputs, width)
        self.below = UNet(width, 2 * width, depth - 1) if depth else None
        if depth:
            self.upsample = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.up = convolutions(2 * width, width)

    def forward(self, x):
        x = self.down(x)
        if self.below is None:
            return x
        x = torch.cat([x, self.upsample(self.below(F.max_pool2d(x, 2)))], 1)
        return self.up(x)


def convolutions(inputs, width):
    return nn.Sequential(
        *(nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()),
        *(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()),
    )


def pictures(count):
    """Return pictures with two discs and two squares each, and the masks of the discs."""
    pixels = torch.stack(torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
    offsets = (pixels - SIZE * torch.rand(count, 4, 2, 1, 1)).abs()
    discs = (offsets[:, :2].norm(dim=2) < 12).any(1, keepdim=True)
    squares = (offsets[:, 2:].amax(2) < 7).any(1, keepdim=True)
    return (discs | squares) + 0.3 * torch.randn(discs.shape), discs.float()


def peak_megabytes(model, batch):
    """Return the most that torch allocates during a forward and a backward."""
    images, masks = pictures(batch)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        F.binary_cross_entropy_with_logits(model(images), masks).backward()
        model.zero_grad()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 1e6


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet
    torch.manual_seed(0)
    model = nn.Sequential(UNet(1, 16, depth=3), nn.Conv2d(16, 1, 1))
    for bits, batch in (None, BATCH), (None, 3 * BATCH), (8, 3 * BATCH), (4, 3 * BATCH):
        with trimnorm.compress(model, bits) if bits else contextlib.nullcontext():
            peak = peak_megabytes(model, batch)
        print(f"{f'{bits} bits' if bits else 'stock':>6}, batch {batch:2}: peak {peak:.0f} MB")

    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with trimnorm.compress(model, bits=4) as saved:
        for step in range(1, 61):
            images, masks = pictures(3 * BATCH)
            logits = model(images)
            F.binary_cross_entropy_with_logits(logits, masks).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 20 == 0:
                found, true = logits > 0, masks.bool()
                overlap = (found & true).sum() / (found | true).sum()
                print(f"step {step}: intersection over union {overlap:.2f}")
    print(saved)


if __name__ == "__main__":
    main()
