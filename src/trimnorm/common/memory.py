"""Measure the peak memory of a piece of work."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_PROFILER_LOG = re.compile(rb".*(ActivityProfiler\w*|DeviceProperties|CPUAllocator)\.cpp:.*\n")


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Run `work`, and return the most that torch had allocated beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _without_profiler_log(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events, allocations = list(profile.kineto_results.experimental_event_tree()), []
    while events:
        events += (event := events.pop()).children
        if event.name == "[memory]":
            allocations.append((event.start_time_ns, event.extra_fields))
    # By address, since the profiler may also report the release of an older block, at a stale size.
    sizes: dict[int, int] = {}
    held = peak = 0
    for _, block in sorted(allocations, key=lambda allocation: allocation[0]):
        held -= sizes.pop(block.ptr, 0)
        if block.alloc_size > 0:
            sizes[block.ptr] = block.alloc_size
            peak = max(peak, held := held + block.alloc_size)
    return peak


@contextmanager
def _without_profiler_log() -> Iterator[None]:
    """Hold back what is written to stderr, and pass on all but the lines of the profiler's C++."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_PROFILER_LOG.sub(b"", held.read()))
