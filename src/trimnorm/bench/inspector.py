"""What the inspector costs, against the same work without it."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from trimnorm.bench import timing
from trimnorm.bench.records import Row, Setup, Table
from trimnorm.bench.timing import OURS
from trimnorm.inspection import inspect, watch

BATCHES = 4
EVERY = 50
PERIODS = 3  # of EVERY steps each
TRAINING_SIZE = 96  # pixels; at 224 the 300 steps would take a CPU many minutes


def overhead(setup: Setup) -> Iterator[Table]:
    rows = [inspection_row(name, setup) for name in ("resnet18", "resnet50")]
    yield Table(f"Full inspection: {BATCHES} batches of {setup.batch}, 224 pixels", rows)
    yield Table(
        f"{EVERY} watched training steps, one with full statistics: "
        f"batch {setup.batch}, {TRAINING_SIZE} pixels",
        [watching_row("resnet18", setup)],
    )


def inspection_row(name: str, setup: Setup, size: int = 224) -> Row:
    """The findings and `to_dict` count; drawing the page does not."""
    model = torchvision.models.get_model(name).to(setup.device).eval()
    batches = [_batch(setup, size) for _ in range(BATCHES)]

    @torch.no_grad()
    def forward() -> None:
        for images, _ in batches:
            model(images)

    runs: dict[str, timing.Work] = {
        OURS: lambda: inspect(model, batches).to_dict(),
        "forward pass": forward,
    }
    return timing.row_of(name, timing.interleaved(runs, setup))


def watching_row(name: str, setup: Setup, size: int = TRAINING_SIZE, every: int = EVERY) -> Row:
    """Twin networks take turns step by step, and their times are added up over whole periods."""
    watched = torchvision.models.get_model(name).to(setup.device)
    batch = _batch(setup, size)
    runs = {OURS: _step(watched, *batch), "plain training": _step(copy.deepcopy(watched), *batch)}
    with watch(watched, every=every):
        steps = timing.interleaved(runs, replace(setup, rounds=PERIODS * every))
    periods = {
        run: [sum(times[start : start + every]) for start in range(0, len(times), every)]
        for run, times in steps.items()
    }
    return timing.row_of(name, periods)


def _batch(setup: Setup, size: int) -> tuple[Tensor, Tensor]:
    images = torch.randn(setup.batch, 3, size, size, device=setup.device)
    return images, torch.randint(1000, (setup.batch,), device=setup.device)


def _step(model: nn.Module, images: Tensor, labels: Tensor) -> timing.Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
