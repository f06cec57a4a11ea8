"""What the inspector costs, as a multiple of the same work without it."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from trimnorm.inspection import inspect, watch

Clock = Callable[[], float]

_CLASSES = 10


def inspection_cost(
    device: str = "cpu",
    *,
    model: str = "resnet18",
    batch_size: int = 16,
    size: int = 224,
    batches: int = 4,
    repeats: int = 3,
    clock: Clock = time.perf_counter,
) -> float:
    """A full inspection, findings and `to_dict` included, over plain forward passes."""
    network = _network(model, device).eval()
    data = [_batch(batch_size, size, device) for _ in range(batches)]

    @torch.no_grad()
    def plain() -> None:
        for images, _ in data:
            network(images)

    inspect(network, data[:1])  # compiles the kernels
    return _ratio(plain, lambda: inspect(network, data).to_dict(), repeats, device, clock)


def watching_cost(
    device: str = "cpu",
    *,
    model: str = "resnet18",
    batch_size: int = 16,
    size: int = 96,
    every: int = 50,
    repeats: int = 3,
    clock: Clock = time.perf_counter,
) -> float:
    """Watched training over plain training, for `every` steps with full statistics in one.

    The two take turns step by step on twin networks, so that a machine's drift hits both alike.
    """
    images, labels = _batch(batch_size, size, device)

    def trainer(network: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9)

        def step() -> None:
            optimizer.zero_grad()
            F.cross_entropy(network(images), labels).backward()
            optimizer.step()

        return step

    network = _network(model, device)
    plain, watched = trainer(_network(model, device)), trainer(network)
    for context, step in ((nullcontext(), plain), (watch(network), watched)):
        with context:
            step()

    ratios = []
    with watch(network, every=every):
        for _ in range(repeats):
            pairs = [
                [_seconds(step, device, clock) for step in (plain, watched)] for _ in range(every)
            ]
            without, within = map(sum, zip(*pairs, strict=True))
            ratios.append(within / without)
    return statistics.median(ratios)


def _network(name: str, device: str) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return torchvision.models.get_model(name, num_classes=_CLASSES).to(device)


def _batch(batch_size: int, size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(batch_size, 3, size, size, device=device)
    return images, torch.randint(_CLASSES, (batch_size,), device=device)


def _ratio(
    plain: Callable[[], object],
    other: Callable[[], object],
    repeats: int,
    device: str,
    clock: Clock,
) -> float:
    pairs = [[_seconds(work, device, clock) for work in (plain, other)] for _ in range(repeats)]
    return statistics.median(within / without for without, within in pairs)


def _seconds(work: Callable[[], object], device: str, clock: Clock) -> float:
    start = clock()
    work()
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return clock() - start
