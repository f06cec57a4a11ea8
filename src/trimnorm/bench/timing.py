"""Time several pieces of work in turns, so that a slow spell of the machine hits them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable

import torch

from trimnorm.bench.records import Row, Setup, Spread

Work = Callable[[], object]
OURS = "ours"
SHORTEST_SAMPLE = 0.02  # seconds; quicker work is repeated


def interleaved(runs: dict[str, Work], setup: Setup) -> dict[str, list[float]]:
    """Seconds per call in each round. Each round takes every run, starting one further on."""
    repeats = {}
    for name, work in runs.items():
        work()  # compiles
        repeats[name] = max(1, round(SHORTEST_SAMPLE / _seconds(work, 1, setup.device)))
    gc.collect()
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(setup.rounds):
        for name in names:
            times[name].append(_seconds(runs[name], repeats[name], setup.device))
        names.append(names.pop(0))
    return times


def row_of(case: str, times: dict[str, list[float]]) -> Row:
    """Summarise the times of `interleaved`, with ours over each other run's in the same round."""
    ours = times[OURS]
    ratios = {
        peer: spread(a / b for a, b in zip(ours, theirs, strict=True))
        for peer, theirs in times.items()
        if peer != OURS
    }
    return Row(case, spread(1e3 * seconds for seconds in ours), ratios)


def spread(values: Iterable[float]) -> Spread:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return Spread(median, low, high)


def graphed(work: Work) -> Work:
    """The same work as a CUDA graph, which leaves out the cost of launches."""
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def _seconds(work: Work, repeats: int, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats
    wait = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    wait(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait(device)
    return (time.perf_counter() - started) / repeats
