"""What the inspector costs, against the same work without it."""

import copy
import sys
from collections.abc import Iterator

import torch
from torchvision.models import get_model

from trimnorm.bench import timing
from trimnorm.bench.models import random_batch, training_step
from trimnorm.bench.records import Row, Setup, Table
from trimnorm.bench.timing import OURS
from trimnorm.inspection import inspect, watch

BATCHES = 2
EVERY = 50
CPU_ROUNDS = 3  # of an inspection; each takes seconds
CPU_TRAINING_SIZE = 96  # pixels


def overhead(setup: Setup) -> Iterator[Table]:
    """A CPU gets smaller batches or images, so that this takes about two minutes."""
    inspecting, size = setup, 224
    if setup.device.type == "cpu":
        inspecting = Setup(setup.device, min(setup.rounds, CPU_ROUNDS), max(setup.batch // 2, 1))
        size = CPU_TRAINING_SIZE
    yield Table(
        f"Full inspection: {BATCHES} batches of {inspecting.batch}, 224 pixels, "
        f"{inspecting.rounds} rounds",
        [inspection_row(name, inspecting) for name in ("resnet18", "resnet50")],
    )
    yield Table(
        f"A watched training step, weighted as {EVERY - 1} with maxima to 1 with full statistics: "
        f"batch {setup.batch}, {size} pixels",
        [watching_row("resnet18", setup, size)],
    )


def inspection_row(name: str, setup: Setup, size: int = 224) -> Row:
    """The findings and `to_dict` count; drawing the page does not."""
    model = get_model(name).to(setup.device).eval()
    batches = [random_batch(setup, size) for _ in range(BATCHES)]

    @torch.no_grad()
    def forward() -> None:
        for images, _ in batches:
            model(images)

    runs: dict[str, timing.Work] = {
        OURS: lambda: inspect(model, batches).to_dict(),
        "forward pass": forward,
    }
    return timing.row_of(name, timing.interleaved(runs, setup))


def watching_row(name: str, setup: Setup, size: int, every: int = EVERY) -> Row:
    """Three copies of a network take turns: with maxima only, with full statistics, unwatched.

    The timer's warm-up takes step 0, which has full statistics whatever `every` is.
    """
    plain = get_model(name).to(setup.device)
    usual, full = copy.deepcopy(plain), copy.deepcopy(plain)
    batch = random_batch(setup, size)
    models = {"usual": usual, "full": full, "plain": plain}
    with watch(usual, every=sys.maxsize), watch(full, every=1):
        runs = {run: training_step(models[run], *batch, autocast=False) for run in models}
        times = timing.interleaved(runs, setup)
    pairs = zip(times["usual"], times["full"], strict=True)
    watched = [((every - 1) * light + heavy) / every for light, heavy in pairs]
    return timing.row_of(name, {OURS: watched, "plain training": times["plain"]})
