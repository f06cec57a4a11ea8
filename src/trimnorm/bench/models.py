"""Whole networks, converted: their training steps and their evaluation."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import get_model

from trimnorm.bench import cases, timing
from trimnorm.bench.peers import STOCK
from trimnorm.bench.records import Setup, Table
from trimnorm.bench.timing import OURS
from trimnorm.common.memory import peak_bytes
from trimnorm.guards.memory import PERIOD
from trimnorm.guards.samples import SampleGuard
from trimnorm.surgery import convert

NETWORKS = "resnet50", "mobilenet_v2"


def steps(setup: Setup) -> Iterator[Table]:
    """Training steps with fuse=True, with the filter and without."""
    for layout in cases.LAYOUTS:
        rows = []
        for name in NETWORKS:
            stock = get_model(name)
            models = {
                name: convert(copy.deepcopy(stock), fuse=True),
                f"{name}, threshold=None": convert(copy.deepcopy(stock), fuse=True, threshold=None),
                STOCK: stock,
            }
            runs = {run: _step(model, layout, setup) for run, model in models.items()}
            times = timing.interleaved(runs, setup)
            peaks = {run: peak_bytes(work, setup.device) for run, work in runs.items()}
            for run in list(models)[:-1]:
                rows.append(timing.row_of(run, {OURS: times[run], STOCK: times[STOCK]}))
                rows[-1].figures["peak memory"] = peaks[run] / peaks[STOCK]
        yield Table(f"Training step with fuse=True: batch {setup.batch}, {layout}", rows)


def evaluation(setup: Setup) -> Iterator[Table]:
    """Forward passes in eval mode, in twice the rounds, since the gap to measure is small."""
    setup = dataclasses.replace(setup, rounds=2 * setup.rounds)
    for layout in cases.LAYOUTS:
        rows = []
        for name in NETWORKS:
            stock = get_model(name).eval()
            models = {OURS: convert(copy.deepcopy(stock), fuse=True), STOCK: stock}
            runs = {run: _prediction(model, layout, setup) for run, model in models.items()}
            rows.append(timing.row_of(name, timing.interleaved(runs, setup)))
        yield Table(f"Evaluation with fuse=True: batch {setup.batch}, {layout}", rows)


def compiled_steps(setup: Setup) -> Iterator[Table]:
    """A converted model's training step under torch.compile, beside the same in eager mode."""
    for layout in cases.LAYOUTS:
        torch.compiler.reset()
        eager = convert(get_model("resnet18"), fuse=True)
        compiled = copy.deepcopy(eager)
        compiled.compile(fullgraph=True)
        runs = {OURS: _step(compiled, layout, setup), "eager": _step(eager, layout, setup)}
        row = timing.row_of("resnet18", timing.interleaved(runs, setup))
        yield Table(f"Compiled training step with fuse=True: batch {setup.batch}, {layout}", [row])


def guarded_step(setup: Setup) -> Iterator[Table]:
    """The guard's call alone: its share is smaller than the noise between two whole steps."""
    model = get_model("resnet18")
    clean, _ = _place(model, "NCHW", setup)
    spoiled = clean.clone()
    spoiled[0] *= 100
    spoiled[-1, 0, 0, 0] = math.nan
    runs = {"step": _step(model, "NCHW", setup)}
    for name, images in ("clean batch", clean), ("spoiled batch", spoiled):
        guard = SampleGuard().to(setup.device)
        for _ in range(PERIOD):  # as it is after a while
            guard(clean)
        runs[name] = functools.partial(_one_period, guard, images)
    times = timing.interleaved(runs, setup)
    step = times.pop("step")
    rows = [
        timing.row_of(name, {OURS: [each / PERIOD for each in own], "stock step": step})
        for name, own in times.items()
    ]
    yield Table(f"SampleGuard's call, beside a ResNet-18 step: batch {setup.batch}", rows)


def _one_period(guard: SampleGuard, images: Tensor) -> None:
    for _ in range(PERIOD):  # it learns in only one of these calls
        guard(images)


def random_batch(setup: Setup, size: int) -> tuple[Tensor, Tensor]:
    """Images of `size` pixels a side, and labels."""
    images = torch.randn(setup.batch, 3, size, size, device=setup.device)
    return images, torch.randint(1000, (setup.batch,), device=setup.device)


def _place(model: nn.Module, layout: str, setup: Setup) -> tuple[Tensor, Tensor]:
    """Move the model to the device and the layout, and return a batch for it."""
    memory_format = cases.LAYOUTS[layout]
    model.to(setup.device, memory_format=memory_format)  # type: ignore[call-overload]
    images, labels = random_batch(setup, 224)
    return images.to(memory_format=memory_format), labels


def _step(model: nn.Module, layout: str, setup: Setup) -> timing.Work:
    images, labels = _place(model, layout, setup)
    return training_step(model, images, labels, autocast=images.is_cuda)


def _prediction(model: nn.Module, layout: str, setup: Setup) -> timing.Work:
    images, _ = _place(model, layout, setup)

    def predict() -> Tensor:
        with torch.no_grad(), torch.autocast(images.device.type, torch.bfloat16, images.is_cuda):
            return model(images)

    return predict


def training_step(model: nn.Module, images: Tensor, labels: Tensor, autocast: bool) -> timing.Work:
    """One step of SGD with momentum."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
