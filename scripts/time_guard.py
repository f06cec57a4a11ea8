"""Measure SampleGuard's cost and state, and write results/findings/guard-cost.csv.

    python scripts/time_guard.py    # in the project's folder; one core

Each time is the best of several interleaved means over 16 calls, one of which updates the guard.
"""

import csv
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import trimnorm
from trimnorm.guards.memory import PERIOD, Memory
from trimnorm.guards.scoring import Moments

RESULTS = Path("results/findings/guard-cost.csv")


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def best_microseconds(runs: list[Callable[[], object]], rounds: int) -> list[int]:
    best = [math.inf] * len(runs)
    for _ in range(rounds):
        for index, run in enumerate(runs):
            start = time.process_time()
            for _ in range(PERIOD):
                run()
            best[index] = min(best[index], (time.process_time() - start) / PERIOD)
    return [round(1e6 * seconds) for seconds in best]


class Operations(TorchDispatchMode):
    """Counts the operations that are not views, those inside the guard's own operator too."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "trimnorm":
            buffers, mean, std, *rest = args
            with self:
                return Memory(*buffers).observe(Moments(mean, std), *rest)
        self.count += not func.is_view
        return func(*args, **kwargs or {})


def operations_per_call(*shape: int) -> int:
    """On the meta device, where the guard takes the path that it takes on a GPU."""
    guard, x = trimnorm.SampleGuard().to("meta"), torch.empty(shape, device="meta")
    for _ in range(2):  # the second round is as all later ones
        with Operations() as operations:
            for _ in range(PERIOD):
                guard(x)
    return round(operations.count / PERIOD)


def main() -> None:
    torch.set_num_threads(1)
    rows = [["columns", "mlp_step_us", "sound_us", "with_gaps_us"]]
    for columns, rounds in (100, 40), (1000, 15), (10_000, 4):
        x = torch.randn(128, columns)
        gaps = x.masked_fill(torch.rand_like(x) < 0.3, math.nan)
        model = nn.Sequential(nn.Linear(columns, 256), nn.ReLU(), nn.Linear(256, 1))
        runs = [partial(step, model, torch.optim.SGD(model.parameters(), 1e-4), x)]
        runs += [partial(trimnorm.SampleGuard(), table) for table in (x, gaps)]
        rows.append([columns, *best_microseconds(runs, rounds)])
    with RESULTS.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(*rows, sep="\n")
    for shape in (128, 100), (32, 3, 224, 224):
        print(f"Operations on an accelerator for {shape}: {operations_per_call(*shape)}")
    for channels in None, 3, 100_000:
        size = sum(buffer.nbytes for buffer in trimnorm.SampleGuard(channels=channels).buffers())
        print(f"State with channels={channels}: {size / 1e6:.3g} MB")


if __name__ == "__main__":
    main()
